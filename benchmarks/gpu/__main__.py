"""Checks and times qjax on an NVIDIA GPU, and appends each result to a folder as it comes.

python -m benchmarks.gpu train FOLDER   # the GPU's tests, the demo, the notebooks, training steps
python -m benchmarks.gpu infer FOLDER   # frozen networks and single kernels
"""

import argparse
import os
from functools import partial
from pathlib import Path

import jax

from benchmarks import timing
from benchmarks.gpu import checks, kernels, networks, peers
from benchmarks.gpu.runner import Run, Section, Setup

NETWORKS = ("resnet18", "mobilenet_v2")
TORCH = ("torch", "torchvision")


def train_sections():
    yield Section("tests", checks.tests)
    yield Section("demo", checks.demo)
    for path in checks.NOTEBOOKS:
        yield Section(f"notebook/{path.stem}", partial(checks.notebook, path))
    for name in NETWORKS:
        yield Section(f"{name}/qjax", partial(networks.training, name, True))
        yield Section(f"{name}/flax", partial(networks.training, name, False))
    # Last, since a peer that runs out of time should cost no other result.
    for name in NETWORKS:
        yield Section(f"{name}/brevitas", partial(peers.training, name), (*TORCH, "brevitas"))


def infer_sections():
    for name in NETWORKS:
        yield Section(f"{name}/qjax", partial(networks.inference, name, False))
        yield Section(f"{name}/plain-xla", partial(networks.inference, name, True))
        for mode in peers.MODES:
            yield Section(f"{name}/torch-{mode}", partial(peers.inference, name, mode), TORCH)
    for name, shapes in kernels.CONVOLUTIONS.items():
        yield Section(f"kernels/{name}", partial(kernels.convolutions, shapes))
    yield Section("kernels/memory", kernels.memory_bound)


COMMANDS = {"train": train_sections, "infer": infer_sections}


def comparisons(results):
    """For each network, a table of its contenders from the fastest down."""
    for network in NETWORKS:
        if isinstance(ours := results.get(f"{network}/qjax"), timing.Seconds):
            times = sorted(
                (result, name.partition("/")[2])
                for name, result in results.items()
                if name.startswith(f"{network}/") and isinstance(result, timing.Seconds)
            )
            rows = [(n, f"{t * 1e3:.2f}", f"{ours / t:.2f}", f"{t / ours:.2f}") for t, n in times]
            yield timing.markdown((network, "ms", "qjax ÷ this", "this ÷ qjax"), rows)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.split("\n")[0])
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="of sections")
    parser.add_argument("--seconds", type=float, default=450, help="time limit (default: 450)")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the command")
    options = parser.parse_args()
    sections = list(COMMANDS[options.command]())
    names = [section.name for section in sections]
    for prefix in options.only:
        if not any(name.startswith(prefix) for name in names):
            parser.error(f"--only: no section starts with {prefix!r}; choose from {names}")
    sections = [each for each in sections if each.name.startswith(tuple(options.only))]

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sections share one GPU.
    device = jax.devices()[0]
    if device.platform != "gpu" and not options.small:
        parser.error("JAX finds no GPU; pass --small to try the command on the CPU")
    setup = Setup(options.folder.resolve(), device.platform == "gpu", options.small)
    run = Run(setup, options.command)
    sizes = "small sizes, whose times mean nothing" if setup.is_small else f"batch {setup.batch}"
    run.write(f"# {options.command}: {device.device_kind}, {sizes}\n\nHost: {timing.machine()}")
    run.all(sections, options.seconds)
    for table in comparisons(run.results):
        run.write(table)
    run.write(f"Failed: {', '.join(run.failed)}" if run.failed else "Nothing failed.")
    raise SystemExit(bool(run.failed))


if __name__ == "__main__":
    main()
