import gzip
import re

import jax
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax.demo import data, recipe
from qjax.demo.__main__ import main
from qjax.kernels.cpu import isa


def write_idx(path, array, compress):
    content = (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes() + array.tobytes()
    )
    path.write_bytes(gzip.compress(content) if compress else content)


@pytest.fixture
def folder(tmp_path, rng):
    """Dark and bright images. The training files are gzipped and the test files are not."""
    for prefix, suffix in (("train", ".gz"), ("t10k", "")):
        labels = rng.integers(2, size=32, dtype=np.uint8)
        images = rng.integers(99, size=(32, 4, 4), dtype=np.uint8) + 150 * labels[:, None, None]
        write_idx(tmp_path / f"{prefix}-images-idx3-ubyte{suffix}", images, suffix)
        write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte{suffix}", labels, suffix)
    return tmp_path


def test_the_demo_trains_and_freezes(folder, capsys):
    main(["--data", str(folder), "--bits", "2", "--epochs", "60"])
    report = capsys.readouterr().out
    assert "100.00% (W2A2, finn)" in report
    assert " 0 of 64," in report


@pytest.mark.skipif(not isa.supported(), reason="needs the CPU's kernels")
@pytest.mark.cpu
def test_the_frozen_network_runs_on_generated_kernels(rng):
    images = rng.random((2, 28, 28, 1), np.float32)
    model = recipe.QuantizedCNN(images.shape[1:], 10, 8, nnx.Rngs(0))
    for layer in (model.conv1, model.conv2, model.conv3, model.dense):
        layer.output.set_range(-4, 4)
    traced = jax.jit(qjax.freeze(model, images).run_integer).trace(images.astype(np.int8))
    program = traced.lower(lowering_platforms=("cpu",)).as_text()
    # One call for all the layers and pools, and nothing left to XLA's own kernels.
    assert program.count("custom_call @qjax_") == 1
    assert not re.search("stablehlo.(convolution|dot_general|reduce_window)|xf32>", program)


def test_the_digits_are_split_and_scaled():
    pytest.importorskip("sklearn")
    training, test = data.digits()
    assert (len(training), len(test), training.images.max()) == (1437, 360, 1)


@pytest.mark.parametrize(
    ("name", "kept", "message"),
    [
        ("train-images-idx3-ubyte.gz", 40, "damaged gzip"),
        ("t10k-images-idx3-ubyte", 40, "not a whole IDX file"),
        ("t10k-labels-idx1-ubyte", None, "no file named t10k-labels"),
    ],
)
def test_bad_data_is_named(folder, capsys, name, kept, message):
    path = folder / name
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SystemExit):
        main(["--data", str(folder)])
    assert message in capsys.readouterr().err
