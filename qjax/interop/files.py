"""`load` and `save`, which pick a format by the file's suffix."""

import importlib
import os
import shutil
import tempfile
from pathlib import Path
from types import ModuleType

from qjax.interop.errors import InvalidModelError
from qjax.network import Network
from qjax.promotion import standard_promotion

# Each is a suffix, an extra, and a subpackage with `read(path, target)` and `write(network)`.
FORMATS = ("tflite", "onnx")


@standard_promotion
def load(path: str | os.PathLike[str], *, target: str | None = None) -> Network:
    """Reads a quantized `.tflite`, ONNX or QONNX model.

    Args:
        path: A file whose name ends in `.tflite` or `.onnx`.
        target: The runtime whose codes to give. A `.tflite` file needs `"tflite-micro"`,
            `"litert-reference"` or `"litert"`, since they differ; an `.onnx` file needs none.

    Returns:
        A network that runs at any batch size.

    Raises:
        UnsupportedModelError: Lists every node that qjax cannot run exactly.
        InvalidModelError: The file is truncated or corrupt.

    Example:
        >>> import tempfile
        >>> model = nnx.Sequential(qjax.layers.Quantize(target="litert", range=(0, 255)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     qjax.save(qjax.freeze(model, jnp.zeros((1, 2))), f"{folder}/model.tflite")
        ...     net = qjax.load(f"{folder}/model.tflite", target="litert")
        >>> net(jnp.array([[7.3, 300.0]])).tolist()
        [[7.0, 255.0]]
    """
    file = Path(path)
    try:
        return _format_of(file).read(file, target)
    except InvalidModelError as error:
        raise InvalidModelError(f"{file} is not a valid model: {error}") from error


@standard_promotion
def save(net: Network, path: str | os.PathLike[str]) -> None:
    """Writes a network for its target's runtime. A failed save leaves an existing file whole.

    Args:
        net: The result of `qjax.freeze` or `qjax.load`.
        path: Ends in `.onnx` for the targets `"onnxruntime"` and `"finn"`, else in `.tflite`.

    Raises:
        UnsupportedModelError: Lists every node that the format cannot hold exactly.

    Example:
        >>> import pathlib, tempfile
        >>> model = nnx.Sequential(qjax.layers.Quantize(target="tflite-micro", range=(0, 1)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "model.tflite")
        ...     qjax.save(qjax.freeze(model, jnp.zeros((1, 2))), path)
        ...     path.read_bytes()[4:8]
        b'TFL3'
    """
    if not isinstance(net, Network):
        raise TypeError(f"net must be a Network, as qjax.freeze returns, got {type(net).__name__}")
    contents = _format_of(Path(path)).write(net)
    file = Path(path).resolve()
    if not file.parent.is_dir():
        raise FileNotFoundError(f"the folder of path {str(path)!r} does not exist")
    # A rename is atomic only within one file system, so the draft lies next to the file.
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".qjax-") as folder:
        draft = Path(folder, file.name)
        with draft.open("wb") as stream:
            stream.write(contents)
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)


def _format_of(path: Path) -> ModuleType:
    name = path.suffix.lower().removeprefix(".")
    if name not in FORMATS:
        raise ValueError(f"path must end in .tflite or .onnx, got {str(path)!r}")
    try:
        return importlib.import_module(f"qjax.interop.{name}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f".{name} files need the module {error.name!r}; install qjax with its {name} extra, "
            f'as in pip install ".[{name}]" from a checkout',
            name=error.name,
        ) from error
