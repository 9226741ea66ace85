"""Real models against the real runtimes. QJAX_TEST_INPUTS=1000 makes it the full comparison."""

import numpy as np
import pytest

from qjax.interop import UnsupportedModelError, load
from qjax.interop.tflite import write
from qjax.interop.tflite.decode import decode
from tests.interop.tflite.runtimes import (
    INPUTS,
    TARGETS,
    Runtime,
    assert_same,
    exposed,
    random_codes,
)

MOBILENET = "tflite-micro/mobilenet_v2_quantized_1x3x224x224"
# Without QJAX_TEST_INPUTS, each model runs for the target beside it alone.
MODELS = {
    "mlperf-tiny/ad01_int8": "litert-reference",
    "mlperf-tiny/kws_ref_model": "tflite-micro",
    "mlperf-tiny/pretrainedResnet_quant": "litert",
    "mlperf-tiny/str_ww_ref_model": "litert-reference",
    "tflite-micro/hello_world_int8": "tflite-micro",
    "tflite-micro/person_detect": "tflite-micro",
    MOBILENET: None,
}
CASES = [
    (name, target)
    for name, usual in MODELS.items()
    for target in TARGETS
    # LiteRT refuses the quantized axis of person_detect's biases.
    if target == usual or (INPUTS and "person_detect" not in name)
]
ONE_OP = {"add": 17, "conv": 22, "leaky_relu": 23, "quantize": 2, "sub": 5, "transpose_conv": 5}
# These come from an older tflite-micro. Today's runtimes, and qjax, miss them by so many codes.
STALE_GOLDEN_FILES = {
    f"leaky_relu/leaky_relu{i}": n for i, n in {3: 3, 11: 1, 18: 1, 19: 1}.items()
}
ONE_OP_FILES = [
    f"{kind}/{kind}{index}"
    for kind, count in ONE_OP.items()
    for index in range(count)
    if INPUTS or index % 6 == 0
]


@pytest.mark.parametrize(("name", "target"), CASES)
def test_every_tensor_equals_the_runtimes(name, target, models, rng):
    path = models / f"{name}.tflite"
    net, contents = load(path, target=target), path.read_bytes()
    operators = decode(contents).operators
    names = [op.output.name for op in operators if op.kind != "PAD"]
    whole, inside = Runtime(contents, target), Runtime(exposed(contents, names), target)
    batch = 10 if INPUTS else 3
    for _ in range(max(INPUTS // batch // (10 if name == MOBILENET else 1), 1)):
        codes = random_codes(rng, net.integer_inputs[0], batch)
        tensors = net.intermediates(codes, integer=True)
        assert_same([tensors[each] for each in names], inside.batch(codes), names)
        results = net.run_integer(codes) if INPUTS else tensors[names[-1]]
        assert_same(results, whole.batch(codes))
    assert_same(results, Runtime(write(net), target).batch(codes))


@pytest.mark.parametrize("name", ONE_OP_FILES)
def test_one_op_models_give_their_golden_files(name, models):
    path = models / f"tflite-micro/seanet/{name}.tflite"
    net = load(path, target="tflite-micro")

    def table(part, tensor):
        (file,) = path.parent.glob(f"{path.stem}_{part}_*.csv")
        return np.array(file.read_text().replace(",", " ").split(), tensor.dtype).reshape(
            tensor.shape
        )

    inputs = [table(f"input{index}", tensor) for index, tensor in enumerate(net.integer_inputs)]
    expected = golden = table("golden", *net.integer_outputs)
    if name in STALE_GOLDEN_FILES:
        (expected,) = Runtime(path.read_bytes(), "tflite-micro")(*inputs)
        assert np.count_nonzero(expected != golden) == STALE_GOLDEN_FILES[name]
    np.testing.assert_array_equal(net.run_integer(*inputs), expected)


@pytest.mark.parametrize(
    "name", ONE_OP_FILES if INPUTS else ["sub/sub0", "transpose_conv/transpose_conv0"]
)
def test_one_op_models_equal_the_runtime(name, target, models, rng):
    path = models / f"tflite-micro/seanet/{name}.tflite"
    net, runtime = load(path, target=target), Runtime(path.read_bytes(), target)
    (out,) = net.integer_outputs
    for _ in range(INPUTS or 1):
        inputs = [
            np.int32(out.shape)
            if "transpose" in name and len(each.shape) == 1
            else random_codes(rng, each, each.shape[0])
            for each in net.integer_inputs
        ]
        np.testing.assert_array_equal(net.run_integer(*inputs), *runtime(*inputs))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("trained_lstm_int8", "UNIDIRECTIONAL_SEQUENCE_LSTM"), ("person_detect_vela", "ethos-u")],
)
def test_other_models_are_refused(name, kind, models):
    with pytest.raises(UnsupportedModelError, match=kind) as caught:
        load(models / f"tflite-micro/{name}.tflite", target="tflite-micro")
    assert len(caught.value.nodes) == 1
