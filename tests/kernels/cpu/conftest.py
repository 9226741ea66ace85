import shutil

import pytest

from qjax.kernels import cpu, sources
from qjax.kernels.cpu import isa
from qjax.kernels.primitive import kernel_p
from tests.kernels.cpu.machines import ArmCall, BochsCall, GuardedCall


@pytest.fixture(params=isa.INSTRUCTION_SETS, ids=lambda each: each.name)
def on_each_instruction_set(request, monkeypatch):
    """Sends eager ops to one instruction set's generated code, with constant weights."""
    machine = GuardedCall
    if request.param not in isa.supported():
        machine = ArmCall if "neon" in request.param.features else BochsCall
        if not all(map(shutil.which, machine.tools)):
            pytest.skip(f"this CPU lacks {request.param.name}; it takes {', '.join(machine.tools)}")

    def run(*operands, kernel, **_):
        results = cpu.generate(machine(request.param), kernel, operands)
        assert results is not None, "no kernel was generated"
        return results

    monkeypatch.setattr(kernel_p, "impl", run)
    monkeypatch.setattr(sources.Constant, "if_compiling", sources.Constant)
    return request.param
