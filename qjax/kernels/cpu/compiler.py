"""Turns LLVM modules into machine code in this process."""

import functools
import threading

import llvmlite.binding as llvm

from qjax.kernels.cpu.assembly import Module
from qjax.kernels.cpu.isa import InstructionSet

_addresses: dict[str, int] = {}
_lock = threading.RLock()


def load(module: Module, isa: InstructionSet) -> int:
    """The address of the module's function. Each distinct module is compiled once.

    Only machine code is kept, some kilobytes a module. XLA may call it until the process ends.
    """
    with _lock:
        if module.name not in _addresses:
            for each in module.imports.values():
                load(each, isa)
            machine, engine = target_machine(isa, llvm.get_process_triple()), _engine(isa)
            with optimize(module.source, machine) as optimized:
                engine.add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(optimized)))
            engine.finalize_object()
            _addresses[module.name] = engine.get_function_address(module.name)
        return _addresses[module.name]


def optimize(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The generator has already unrolled and vectorized, so a few cheap passes are enough.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _create_machine(isa: InstructionSet, triple: str) -> llvm.TargetMachine:
    _initialize()
    # Without this tuning, LLVM splits each `vpdpwssd` into a product and an addition.
    tuning = ["fast-dpwssd"] if triple.startswith("x86") else []
    features = ",".join(f"+{feature}" for feature in (*isa.features, *tuning))
    target = llvm.Target.from_triple(triple)
    # The large code model: in a big process, code and data may be mapped over 2 GB apart.
    return target.create_target_machine(features=features, opt=2, codemodel="large", jit=True)


target_machine = functools.cache(_create_machine)


@functools.cache
def _engine(isa: InstructionSet) -> llvm.ExecutionEngine:
    """The JIT linker. It takes ownership of its target machine, so it gets a separate one."""
    machine = _create_machine(isa, llvm.get_process_triple())
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
