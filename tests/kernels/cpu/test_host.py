"""Which instruction set a system gets, given what it reports and which jaxlib it has."""

import ctypes
import platform
import sys
import types
from pathlib import Path

import jax
import llvmlite.binding as llvm
import numpy as np
import pytest

from qjax import ops
from qjax.kernels.cpu import abi, host, isa

HEADER = "xla/ffi/api/c_api.h"


@pytest.fixture
def best_on(monkeypatch):
    """The name of the best instruction set of a system with these functions in its C library."""

    def best(system, machine, **functions):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", system)
            patch.setattr(platform, "machine", lambda: machine)
            patch.setattr(ctypes, "CDLL", lambda name: types.SimpleNamespace(**functions))
            return next((each.name for each in isa.supported.__wrapped__()), None)

    return best


# `AT_HWCAP` and `AT_HWCAP2` as QEMU gives them for `cortex-a72`, `neoverse-n1` and `max`.
@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        (0x8FB, 0, "neon"),
        (0x119FFB, 0, "neon-dot"),
        (0x2CBFFFFB, 0x76181, "neon-i8mm"),
        (1, 0, None),
    ],
)
def test_linux_on_arm(best_on, first, second, name):
    @ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)
    def getauxval(entry):
        return {16: first, 26: second}[entry]

    assert best_on("linux", "aarch64", getauxval=getauxval) == name


@pytest.mark.parametrize(
    ("known", "name"),
    [
        ({"DotProd": 1, "I8MM": 0}, "neon-dot"),
        ({"DotProd": 1, "I8MM": 1}, "neon-i8mm"),
        ({}, "neon"),
    ],
    ids=["M1", "M2", "no such keys"],
)
def test_apple_silicon(best_on, known, name):
    pointers = ctypes.POINTER(ctypes.c_int32), ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *pointers, ctypes.c_size_t)
    def sysctlbyname(key, value, size, new, new_size):
        feature = key.decode().removeprefix("hw.optional.arm.FEAT_")
        if feature not in known or size[0] < 4 or new or new_size:
            return -1
        value[0] = known[feature]
        return 0

    assert best_on("darwin", "arm64", sysctlbyname=sysctlbyname) == name


@pytest.mark.parametrize(
    ("system", "machine", "name"),
    [
        ("linux", "x86_64", "avx2"),
        ("darwin", "x86_64", "avx2"),
        ("win32", "AMD64", None),
        ("win32", "ARM64", None),
        ("linux", "ppc64le", None),
    ],
)
def test_other_systems(best_on, monkeypatch, system, machine, name):
    listed = dict.fromkeys(["avx2", "fma", "popcnt", "bmi2", "neon"], True) | {"avxvnni": False}
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: listed)
    assert best_on(system, machine) == name


@pytest.fixture
def install_header(monkeypatch, tmp_path):
    """Makes it seem that jaxlib came with an edited header, or at first with none."""
    header = Path(jax.ffi.include_dir(), HEADER).read_text()
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    monkeypatch.setattr(abi, "version", abi.version.__wrapped__)
    monkeypatch.setattr(isa, "supported", isa.supported.__wrapped__)
    monkeypatch.setattr(host, "features", lambda: {"neon"})

    def install(old, new):
        assert old in header
        (tmp_path / HEADER).parent.mkdir(parents=True)
        (tmp_path / HEADER).write_text(header.replace(old, new))

    return install


def test_the_installed_call_frame_is_known():
    assert abi.version() >= (0, 3)


def test_a_later_minor_version_is_the_one_declared(install_header):
    install_header("#define XLA_FFI_API_MINOR", "#define XLA_FFI_API_MINOR 41  //")
    assert abi.version() == (0, 41)


@pytest.mark.parametrize(
    ("line", "added", "is_known"),
    [
        ("#define XLA_FFI_API_MAJOR", " 1  //", False),
        ("void** args;", "int64_t more;", False),
        ("XLA_FFI_DataType dtype;", "int32_t a; int32_t b;", False),
        ("_XLA_FFI_API_STRUCT_FIELD(XLA_FFI_Stream_Get);", "void* more;", False),
        ("XLA_FFI_Task* task;", "int32_t priority;", False),
        ("XLA_FFI_ExecutionStage stage;", "int32_t in_the_padding;", True),
        ("void** rets;", "int64_t more;", True),
        ("_XLA_FFI_API_STRUCT_FIELD(XLA_FFI_RunId_Get);", "void* more;", True),
    ],
)
def test_kernels_need_every_field_in_its_place(install_header, line, added, is_known):
    install_header(line, line + added)
    assert bool(isa.supported()) == is_known


@pytest.mark.usefixtures("install_header")
def test_without_a_header_the_portable_path_runs():
    dense, x = jax.jit(lambda x: ops.dense(x, np.full((73, 2), 3, np.int8))), np.ones((3, 73), "i1")
    assert "custom_call @qjax" not in dense.lower(x).as_text()
    assert (dense(x) == 219).all()
