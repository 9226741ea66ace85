import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest

import qjax
from qjax import steps
from qjax.network import Node, Tensor


def network(step):
    x, y = (Tensor(name, (1, 2, 3), qjax.Int(8), 0.5) for name in "xy")
    return qjax.Network((Node(step, ("x",), y),), (x,), ("y",), "litert")


GOOD, BAD = network(steps.Slice(((None, None, -1),))), network(steps.Function(abs, "abs"))


def test_save_replaces_a_file_through_a_link_and_keeps_its_mode(tmp_path):
    file, link = tmp_path / "model.TFLITE", tmp_path / "latest.tflite"
    file.write_text("old")
    file.chmod(0o640)
    link.symlink_to(file)
    qjax.save(GOOD, str(link))
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640
    codes = np.arange(6, dtype=np.int8).reshape(1, 2, 3)
    assert qjax.load(file, target="litert").run_integer(codes).tolist() == codes[:, ::-1].tolist()
    assert set(tmp_path.iterdir()) == {file, link}


@pytest.mark.parametrize(("net", "error"), [(BAD, qjax.UnsupportedModelError), (GOOD, OSError)])
def test_a_failed_save_leaves_the_old_file_whole(net, error, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    file = tmp_path / "model.tflite"
    file.write_text("old")
    with pytest.raises(error):
        qjax.save(net, file)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.tflite or \.onnx"):
        qjax.load(tmp_path / "model.pb")
    with pytest.raises(TypeError, match="net must be a Network"):
        qjax.save("model.tflite", GOOD)
    with pytest.raises(FileNotFoundError, match=r"missing/model\.tflite"):
        qjax.save(GOOD, tmp_path / "missing/model.tflite")


def test_qjax_imports_without_the_extras_and_says_what_to_install():
    script = """if True:
        import sys
        sys.modules.update(ai_edge_litert=None, onnx=None)
        import qjax
        for name in ("a.tflite", "a.onnx"):
            try:
                qjax.load(name)
            except ModuleNotFoundError as error:
                print(error)
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert 'pip install ".[tflite]"' in printed and 'pip install ".[onnx]"' in printed


@pytest.mark.parametrize("fault", [TypeError, ValueError, KeyError, NotImplementedError])
@pytest.mark.parametrize(("name", "target"), [("m.tflite", "litert"), ("m.onnx", "onnxruntime")])
def test_a_fault_in_qjax_is_not_blamed_on_the_model(name, target, fault, tmp_path, monkeypatch):
    def broken(*args, **options):
        raise fault("a fault in qjax")

    grid, path = qjax.Grid(0.5, 0, qjax.Int(8)), tmp_path / name
    step = steps.Linear.build(target, grid, np.ones((1, 3, 3), np.int8), grid, None, grid)
    net = dataclasses.replace(network(step), target=target)
    qjax.save(net, path)
    monkeypatch.setattr(steps.Linear, "build", broken)
    monkeypatch.setattr(steps.Linear, "window", broken)
    for action in (lambda: qjax.load(path, target=target), lambda: qjax.save(net, path)):
        with pytest.raises(fault, match="a fault in qjax") as caught:
            action()
        assert caught.type is fault


@pytest.mark.parametrize("target", ["litert", "onnxruntime", "finn"])
def test_a_step_on_floats_is_saved_or_refused(target, tmp_path):
    x, y = (Tensor(name, (1, 2, 3)) for name in "xy")
    path = tmp_path / ("m.tflite" if target == "litert" else "m.onnx")
    for step in (
        *(kind(1, 1) for kind in (steps.MaxPool, steps.AvgPool, steps.SumPool)),
        steps.Linear.of_floats(np.eye(3)),
        steps.Mean(()),
        steps.Pad(((0, 0), (0, 0))),
    ):
        try:
            qjax.save(qjax.Network((Node(step, ("x",), y),), (x,), ("y",), target), path)
        except qjax.UnsupportedError as error:
            assert [name for name, _ in error.nodes] == ["y"]
