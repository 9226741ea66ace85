"""The layout of XLA's FFI structs that handlers assume, checked against jaxlib's `c_api.h`.

A minor version may grow an embedded struct and move later fields, so each offset is checked.
"""

import functools
import re
from pathlib import Path

import jax

_MAJOR_VERSION = 0

# Offsets in 8-byte words.
CALL_FRAME = {
    "extension_start": 1,
    "api": 2,
    "ctx": 3,
    "args.size": 7,
    "args.args": 9,
    "rets.size": 12,
    "rets.rets": 14,
}
BUFFER = {"data": 3}
EXTENSION = {"extension_base.type": 1, "metadata": 3}
METADATA = {"api_version.struct_size": 1, "api_version.major_version": 3, "traits": 4}
API = {"Error_Destroy": 8, "ThreadPool_Schedule": 17, "ThreadPool_NumThreads": 18}

_STRUCTS = {
    "CallFrame": CALL_FRAME,
    "Buffer": BUFFER,
    "Metadata_Extension": EXTENSION,
    "Metadata": METADATA,
    "Api": API,
    "Error_Destroy_Args": {"error": 2},
    "ThreadPool_Schedule_Args": {"ctx": 2, "task": 3, "data": 4},
    "ThreadPool_NumThreads_Args": {"ctx": 2, "num_threads": 3},
}


@functools.cache
def version() -> tuple[int, int] | None:
    """The installed FFI version, or `None` unless its header shows the layout above."""
    path = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    header = re.sub(r"//.*|XLA_FFI_", "", path.read_text("utf-8")) if path.exists() else ""
    header = re.sub(r"_API_STRUCT_FIELD\((\w+)\)", r"void* \1", header)
    numbers = {name: int(n) for name, n in re.findall(r"#define API_(M..OR) (\d+)", header)}
    bodies = dict(re.findall(r"struct (\w+) \{(.*?)\}", header, re.DOTALL))
    is_known = numbers.get("MAJOR") == _MAJOR_VERSION and all(
        {(name, 8 * word) for name, word in words.items()} <= _lay_out(struct, bodies)[0].items()
        for struct, words in _STRUCTS.items()
    )
    return (numbers["MAJOR"], numbers["MINOR"]) if is_known else None


def _lay_out(struct: str, bodies: dict[str, str]) -> tuple[dict[str, int], int]:
    """The offset of each field, those of inner structs too, and the size, all in bytes."""
    offsets, end = dict[str, int](), 0
    for kind, name in re.findall(r"([^;]*?)\s*(\w+);", bodies.get(struct, "")):
        if (kind := kind.strip()) in bodies:
            inner, size = _lay_out(kind, bodies)
        else:
            inner, size = {}, 8 if re.search(r"\*|size_t|64_t", kind) else 4
        offsets[name] = start = end + -end % min(size, 8)
        offsets |= {f"{name}.{field}": start + offset for field, offset in inner.items()}
        end = start + size
    return offsets, end + -end % 8
