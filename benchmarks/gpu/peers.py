"""torchvision's networks, channels last: fp16 inference in PyTorch, and training in Brevitas."""

from benchmarks.gpu.networks import seconds_of, seconds_of_step

# The arguments of `torch.compile`. All but the first replay a CUDA graph.
MODES = {
    "eager": None,
    "cuda-graphs": {"backend": "cudagraphs"},
    "compile": {"mode": "reduce-overhead"},
    "max-autotune": {"mode": "max-autotune"},
}


def inference(name, mode, setup):
    """From fp16 images on the device, with the batch norms folded."""
    import torch
    from torch.fx.experimental.optimization import fuse

    model, images = _place(fuse(_float_model(name, setup).eval()), setup, torch.half)
    # Otherwise each replay of a graph would copy the images first.
    torch._dynamo.mark_static_address(images)
    run = torch.compile(model, **MODES[mode]) if MODES[mode] else model

    @torch.no_grad()
    def call():
        run(images)
        torch.get_device_module(images.device).synchronize()

    # It compiles, warms up and records the graph on successive calls.
    for _ in range(3):
        call()
    return lambda: seconds_of(call)


def training(name, setup):
    """One Adam step with 8-bit weights and ReLUs."""
    import torch

    model, images = _place(_with_brevitas(_float_model(name, setup)), setup, torch.float32)
    adam = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    labels = torch.arange(setup.batch, device=images.device)

    def step():
        adam.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        adam.step()
        return loss.detach()

    return lambda: seconds_of_step(step)


def _float_model(name, setup):
    import torchvision
    from torch import nn

    model = getattr(torchvision.models, name)()
    if setup.is_small:
        stem = next(each for each in model.modules() if isinstance(each, nn.Conv2d))
        return nn.Sequential(stem, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model


def _with_brevitas(module):
    from brevitas import nn as qnn
    from torch import nn

    from benchmarks import brevitas_layers

    if isinstance(module, nn.Conv2d):
        shape = module.in_channels, module.out_channels, module.kernel_size[0]
        return brevitas_layers.conv(*shape, 8, stride=module.stride, groups=module.groups)
    if isinstance(module, nn.Linear):
        shape = module.in_features, module.out_features
        return qnn.QuantLinear(*shape, **brevitas_layers.weights(8))
    if isinstance(module, nn.ReLU | nn.ReLU6):
        # Brevitas is timed as it runs after its first 300 steps, which collect slow percentiles.
        return brevitas_layers.activation(8, collect_stats_steps=1)
    for name, child in module.named_children():
        setattr(module, name, _with_brevitas(child))
    return module


def _place(model, setup, dtype):
    import torch

    torch.backends.cudnn.benchmark = True
    device = "cuda" if setup.has_gpu else "cpu"
    layout = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    return model.to(**layout), torch.from_numpy(setup.images()).permute(0, 3, 1, 2).to(**layout)
