"""Finds the features of this CPU, by LLVM's names for them.

On Arm the operating system is asked: LLVM lists no features on macOS, and on Linux it leaves out
the dot products.
"""

import ctypes
import platform
import sys

import llvmlite.binding as llvm

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# An entry of the auxiliary vector and a bit of it, from Linux's `asm/hwcap.h`.
_LINUX_BITS = {"neon": (_AT_HWCAP, 1), "dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}
_MACOS_NAMES = {"dotprod": b"hw.optional.arm.FEAT_DotProd", "i8mm": b"hw.optional.arm.FEAT_I8MM"}


def features() -> set[str]:
    """The features that kernels may use. They need 64-bit addresses and POSIX's `sched_yield`."""
    if sys.platform == "win32" or sys.maxsize < 2**32:
        return set()
    match platform.machine().lower(), sys.platform:
        case "x86_64" | "amd64", _:
            return {name for name, present in llvm.get_host_cpu_features().items() if present}
        case "aarch64", "linux":
            return {name for name, place in _LINUX_BITS.items() if _has_capability(*place)}
        case "arm64", "darwin":
            return {"neon", *(name for name, key in _MACOS_NAMES.items() if _is_enabled(key))}
    return set()


def _has_capability(entry: int, bit: int) -> bool:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return bool(getauxval(ctypes.c_ulong(entry)) >> bit & 1)


def _is_enabled(key: bytes) -> bool:
    """A key that this version of macOS does not know leaves the value at zero."""
    value, size = ctypes.c_int32(0), ctypes.c_size_t(4)
    pointers = ctypes.byref(value), ctypes.byref(size)
    ctypes.CDLL(None).sysctlbyname(key, *pointers, None, ctypes.c_size_t(0))
    return value.value != 0
