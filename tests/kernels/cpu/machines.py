"""Runs generated tasks outside XLA: between guard pages, or on an emulated CPU."""

import ctypes
import itertools
import mmap
import subprocess
import tempfile
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from qjax.kernels.cpu import compiler
from qjax.kernels.cpu.call import Call

POISON = 0x5A


class _Standalone(Call):
    def run(self, tasks, workers):
        self.code.finish()
        sizes = [each.size * each.dtype.itemsize for each in self.outputs] + [self.scratch_bytes]
        buffers = [np.ascontiguousarray(each).tobytes() for each in self.inputs]
        buffers = self.execute(buffers + [bytes([POISON]) * size for size in sizes], tasks)
        results = zip(buffers[len(self.inputs) :], self.outputs, strict=False)
        return [np.frombuffer(data, out.dtype).reshape(out.shape) for data, out in results]


class GuardedCall(_Standalone):
    """Any access just before or just after a buffer is a segmentation fault."""

    def execute(self, buffers, tasks):
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
        task = signature(compiler.load(self.code.module, self.isa))
        for at_end in (False, True):
            guarded = [_between_guards(data, at_end) for data in buffers]
            addresses = np.array([each.ctypes.data for each in guarded], np.uint64)
            for number in reversed(range(tasks)):
                task(addresses.ctypes.data, number, guarded[-1].ctypes.data)
        return [each.tobytes() for each in guarded]


def _between_guards(data, at_end):
    page = mmap.PAGESIZE
    size = -(-len(data) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for guard in (memory, memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), page, 0) == 0
    start = page + (size - len(data) if at_end else 0)
    memory[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return memory[start : start + len(data)]


# Runs each task on the buffers in its data section, then writes that section to standard output.
_ARM_PROGRAM = """
.globl _start
_start: mov x19, 0
next:   ldr x0, =addresses; mov x1, x19; ldr x2, =memory + {scratch}; bl task
        add x19, x19, 1; ldr x0, ={tasks}; cmp x19, x0; blt next
        mov x0, 1; ldr x1, =memory; ldr x2, ={size}; mov x8, 64; svc 0
        mov x0, 0; mov x8, 93; svc 0
.data
.balign 64
addresses: .quad {addresses}
memory: .incbin "memory"
"""


def _linked(module, machine):
    """The task and its subroutines as one LLVM module."""
    whole = llvm.parse_assembly(module.source.replace(module.name, "task"))
    for each in module.imports.values():
        whole.link_in(llvm.parse_assembly(each.source))
    return compiler.optimize(str(whole), machine)


class _Emulated(_Standalone):
    """Runs `commands` on `files`, the code in `task.s` and the buffers, to leave those in `out`."""

    def execute(self, buffers, tasks):
        starts = np.cumsum([0, *map(len, buffers)])
        machine = compiler.target_machine(self.isa, self.triple)
        fields = {
            "addresses": ", ".join(f"memory + {start}" for start in starts[:-1]),
            "scratch": starts[-2],
            "size": starts[-1],
            "tasks": tasks,
        }
        with tempfile.TemporaryDirectory() as folder:
            module = _linked(self.code.module, machine)
            Path(folder, "task.s").write_text(machine.emit_assembly(module))
            Path(folder, "memory").write_bytes(b"".join(buffers))
            for name, text in self.files.items():
                Path(folder, name).write_text(text.format(**fields))
            command = ["sh", "-ec", self.commands]
            subprocess.run(command, cwd=folder, check=True, stdin=subprocess.DEVNULL, timeout=300)
            memory = Path(folder, "out").read_bytes()
        return [memory[start:stop] for start, stop in itertools.pairwise(starts)]


class ArmCall(_Emulated):
    tools = ("qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld")
    triple = "aarch64-unknown-linux-gnu"
    commands = """
        {1} main.s -o main.o; {1} -march=armv8.2-a+dotprod+i8mm task.s -o task.o
        {2} main.o task.o; {0} a.out >out
    """.format(*tools)
    files = {"main.s": _ARM_PROGRAM}  # noqa: RUF012


# Firmware that enters 64-bit mode with the first gigabyte mapped and all vector state enabled.
_FIRMWARE = """
.code16
        cli; lgdtl %cs:table; mov $1, %eax; mov %eax, %cr0; ljmpl $8, $0xf0000 + paging
.code32
paging: mov $16, %ax; mov %ax, %ds; mov %ax, %es; mov %ax, %ss
        mov $0x1000000, %edi  # Bochs allocates memory as it is touched, and loads files whole.
touch:  mov (%edi), %eax; add $0x20000, %edi; cmp $0x2000000, %edi; jb touch
        movl $0x2003, 0x1000; movl $0x3003, 0x2000; mov $0x3000, %edi; mov $0x83, %eax
map:    mov %eax, (%edi); add $0x200000, %eax; add $8, %edi; cmp $0x4000, %edi; jb map
        mov $0x1000, %eax; mov %eax, %cr3; mov $0x40620, %eax; mov %eax, %cr4
        mov $0xc0000080, %ecx; rdmsr; or $0x100, %eax; wrmsr
        mov $0x80000033, %eax; mov %eax, %cr0; ljmp $24, $0xf0000 + long
.code64
long:   xor %ecx, %ecx; xor %edx, %edx; mov $0xe7, %eax; xsetbv
        mov $0x90000, %rsp; mov $0x200000, %eax; jmp *%rax
.align 8
segments: .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff, 0x00af9b000000ffff
table:  .word 31; .long 0xf0000 + segments
.code16
.org 0xfff0
        ljmp $0xf000, $0
.org 0x10000
"""
# The exchange is a breakpoint, at which the debugger saves the buffers.
_X86_PROGRAM = """
.set memory, 0x1000000
        xor %r12, %r12
next:   mov $addresses, %edi; mov %r12, %rsi; mov $memory + {scratch}, %edx; call task
        inc %r12; cmp ${tasks}, %r12; jl next
        xchg %bx, %bx; hlt
addresses: .quad {addresses}
"""
_BOCHS_SETTINGS = """
megs: 64
cpu: model=sapphire_rapids, reset_on_triple_fault=0
romimage: file=firmware
optramimage1: file=program, address=0x200000
optramimage2: file=memory, address=0x1000000
display_library: term
magic_break: enabled=1
sound: driver=dummy
panic: action=fatal
"""


class BochsCall(_Emulated):
    """AVX-512 and VNNI, which QEMU lacks. It takes Bochs 3 with its terminal display."""

    tools = ("bochs", "as", "ld", "script")
    triple = "x86_64-unknown-linux-gnu"
    commands = """
        # Bochs 3.0 doubles this instruction's short displacement when it has an EVEX prefix.
        sed 's/vpinsrb/{disp32} vpinsrb/' task.s | as -o task.o
        as firmware.s -o firmware.o; ld -Ttext 0 -e 0 --oformat binary firmware.o -o firmware
        as main.s -o main.o; ld -T layout --oformat binary main.o task.o -o program
        TERM=vt100 script -qc "bochs -q -debugger -f settings -rc debugger" log >/dev/null
    """
    files = {  # noqa: RUF012
        "firmware.s": _FIRMWARE,
        "main.s": _X86_PROGRAM,
        "layout": "SECTIONS {{ . = 0x200000; .text : {{ main.o(.text) *(.*text* .*data*) }} }}",
        "settings": _BOCHS_SETTINGS,
        "debugger": 'c\nwritemem "out" 0x1000000 {size}\nq\n',
    }
