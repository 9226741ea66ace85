"""LLVM modules as text, which is ten times as quick to build as `llvmlite.ir`'s objects."""

import functools
import hashlib
import re
from collections.abc import Sequence

_OUTER_VALUE = re.compile(r"%v\d+|@table\d+")


class Module:
    """Exports one function, written as `@main`. It must be complete before its name is read.

    Attributes:
        target: The name of the instruction set that it is for.
        imports: The modules whose functions it calls, by name.
    """

    def __init__(self, target: str) -> None:
        self.target = target
        self.imports: dict[str, Module] = {}
        self.globals: dict[str, str] = {}

    @functools.cached_property
    def name(self) -> str:
        """The same code has the same name in every process, as JAX's persistent cache needs."""
        digest = hashlib.sha1("\n".join(self.globals.values()).encode()).hexdigest()
        return f"qjax_{self.target.replace('-', '_')}_{digest}"

    @property
    def source(self) -> str:
        return "\n".join(self.globals.values()).replace("@main(", f"@{self.name}(")

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> str:
        if name not in self.globals:
            self.globals[name] = f"declare {result} @{name}({', '.join(parameters)})"
        return f"@{name}"

    def link(self, other: "Module") -> str:
        """The address of another module's function."""
        self.imports[other.name] = other
        return self.declare(other.name, "void", ())

    def table(self, data: bytes, writable: bool) -> str:
        name, text = f"table{len(self.globals)}", "\\" * bool(data) + data.hex("\\")
        kind = "global" if writable else "constant"
        self.globals[name] = f'@{name} = private {kind} [{len(data)} x i8] c"{text}", align 64'
        return f"@{name}"


class Function:
    """The instructions of one function. Its values are named `%<prefix><number>`.

    Attributes:
        entry: The instructions hoisted to the entry block, such as `alloca`s.
    """

    def __init__(self, module: Module, prefix: str = "v") -> None:
        self.module, self._prefix, self._labels = module, prefix, 0
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.types: dict[str, str] = {}

    def value(self, type: str) -> str:
        name = f"%{self._prefix}{len(self.types)}"
        self.types[name] = type
        return name

    def label(self) -> str:
        self._labels += 1
        return f"b{self._labels}"

    def define(self, name: str, result: str, parameters: Sequence[str]) -> None:
        """Adds the finished function to its module. Each parameter is `"<type> <name>"`."""
        linkage = "" if name == "main" else "internal "
        head = f"define {linkage}{result} @{name}({', '.join(parameters)}) nounwind {{"
        self.module.globals[name] = "\n".join([head, *self.entry, *self.lines, "}"])

    def outline(self, caller: "Function") -> None:
        """Defines this as its module's `main` and calls it, with captured values as arguments."""
        captured: dict[str, str] = {}
        body = _OUTER_VALUE.sub(
            lambda found: captured.setdefault(found[0], f"%p{len(captured)}"), "\n".join(self.lines)
        )
        types = {name: caller.types.get(name, "ptr") for name in captured}
        self.lines = [body, "ret void"]
        self.define("main", "void", [f"{types[name]} {own}" for name, own in captured.items()])
        arguments = ", ".join(f"{type} {name}" for name, type in types.items())
        caller.lines.append(f"call void {caller.module.link(self.module)}({arguments})")
