"""A fingerprint of a user's function, to notice that it was edited between two starts of a run.

It covers the function's bytecode, the user's functions and classes that it refers to, and the module-level
statements that set the other names it reads. So it is blind to comments and to the rest of the file.
Where no statement sets a name (in a notebook, a closure or an object's attribute), its value counts if it is plain
data. A value that the user's code itself changes, such as a counter or a cache, is left out.
"""

import ast
import dis
import functools
import hashlib
import inspect
import linecache
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_MUTATING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "discard", "clear"}
_LOADS_OF_A_NAME = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
_MOST_ITEMS = 1000  # a larger or deeper container is data, not a setting
_MOST_DEPTH = 4


def code_fingerprint(function: Any) -> str:
    """`function` is any callable: also a class, an object with `__call__`, or a `functools.partial`."""
    return hashlib.sha256(ascii(_CodeWalker(function).describe()).encode()).hexdigest()[:16]


class _CodeWalker:
    """Visits each object that a function can reach, and describes those that the user has written."""

    def __init__(self, function: Any) -> None:
        self.pending = [function]
        self.parts: list[Any] = []
        self.named_values: list[tuple[str, Any]] = []  # of names that no statement sets
        self.mutated_names: set[str] = set()
        while isinstance(function, functools.partial):
            function = function.func
        self.package = _package_of(function)  # it counts as the user's even if it is installed

    def describe(self) -> list[Any]:
        seen: dict[int, Any] = {}  # it holds on to each object, so that no id is used twice
        while self.pending:
            value = self.pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)
        for name, value in self.named_values:
            if name not in self.mutated_names and _is_plain_data(value):
                self.parts.append((name, _literal(value)))
        return self.parts

    def _visit(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, functools.partial):
            self.parts += [_literal(value.args), _literal(value.keywords)]
            self.pending += filter(callable, [value.func, *value.args, *value.keywords.values()])
        elif isinstance(value, MethodType):
            self.pending += [value.__func__, value.__self__]
        elif isinstance(value, classmethod | staticmethod):
            self.pending.append(value.__func__)
        elif isinstance(value, property):
            self.pending.append(value.fget)
        elif isinstance(value, dict | list | tuple):  # such as a table of graders
            self.pending += filter(callable, value.values() if isinstance(value, dict) else value)
        else:
            self.pending.append(type(value))
            if self._is_defined_by_user(type(value)):
                self.named_values += getattr(value, "__dict__", {}).items()
            if callable(value):  # a wrapper, such as `functools.cache`, has the user's function as an attribute
                self.pending += filter(inspect.isfunction, getattr(value, "__dict__", {}).values())

    def _is_user_code(self, package: str, file: str | None) -> bool:
        if package == __name__.partition(".")[0]:
            return False
        return package == self.package or bool(file and not file.startswith(_LIBRARY_FOLDERS))

    def _is_defined_by_user(self, value: Any) -> bool:
        module = sys.modules.get(str(value.__module__))
        return self._is_user_code(_package_of(value), getattr(module, "__file__", None))

    def _visit_class(self, cls: type) -> None:
        for base in filter(self._is_defined_by_user, cls.__mro__):
            members = vars(base).values()
            self.pending += [
                member for member in members if callable(member) or isinstance(member, property | classmethod)
            ]
            namespace = getattr(sys.modules.get(base.__module__), "__dict__", {})
            self.parts += _assignments(namespace, base.__name__, set())

    def _visit_function(self, function: FunctionType) -> None:
        captured = _captured_values(function)
        self.pending += filter(callable, captured.values())  # also of a library's function, which may wrap the user's
        if not self._is_defined_by_user(function):
            return
        self.named_values += captured.items()
        self.mutated_names.update(_mutated_names(function.__code__))
        self.parts += map(_literal, (function.__code__, function.__defaults__, function.__kwdefaults__))
        namespace = function.__globals__
        instructions = list(_instructions(function.__code__))
        attributes = [op.argval for op in instructions if op.opname in ("LOAD_ATTR", "LOAD_METHOD")]
        for name in dict.fromkeys(op.argval for op in instructions if op.opname == "LOAD_GLOBAL"):
            self._visit_global(namespace, name, attributes)
        for name in [name for name, value in namespace.items() if value is function]:
            self.parts += _assignments(namespace, name, set())  # as in `reward = make_reward(limit=200)`

    def _visit_global(self, namespace: dict[str, Any], name: str, attributes: list[str]) -> None:
        """`attributes` are all those that the function reads. Of a module of the user's, only they count."""
        value = namespace.get(name)
        if not isinstance(value, ModuleType):
            statements = list(_assignments(namespace, name, set()))
            self.parts += statements
            if not statements:  # it is imported, or set in a notebook
                self.named_values.append((name, value))
            self.pending.append(value)
        elif self._is_user_code(value.__name__.partition(".")[0], vars(value).get("__file__")):
            for attribute in dict.fromkeys(attributes):
                if attribute in vars(value):
                    others = [other for other in attributes if other != attribute]  # modules may import each other
                    self._visit_global(vars(value), attribute, others)


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", None)).partition(".")[0]


def _captured_values(function: FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that it uses."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the enclosing function has not set this variable
            values[name] = cell.cell_contents
    return values


def _mutated_names(code: CodeType) -> Iterator[str]:
    """The globals, captured variables and attributes that the code sets, or whose content it changes."""
    if code.co_name in ("__init__", "__post_init__"):  # what these set is the object's configuration
        return
    instructions = list(_instructions(code))
    # In `cache[key] = value` and `calls.append(value)`, the change starts at the same column as the container's name.
    changes = {
        _start_of(op)
        for op in instructions
        if op.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")
        or (op.opname in ("LOAD_ATTR", "LOAD_METHOD") and op.argval in _MUTATING_METHODS)
    }
    for op in instructions:
        is_set = op.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
        if is_set or (op.opname in _LOADS_OF_A_NAME and _start_of(op) in changes):
            yield op.argval


def _start_of(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def _is_plain_data(value: Any, depth: int = 0) -> bool:
    """A number or a text, or a small container of those."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = value.values() if isinstance(value, dict) else value
        is_small = len(items) <= _MOST_ITEMS and depth < _MOST_DEPTH
        return is_small and all(_is_plain_data(item, depth + 1) for item in items)
    return isinstance(value, str | bytes | int | float | None)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of inner functions and comprehensions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _literal(value: Any) -> Any:
    """A form of the value that is the same in every process: without addresses, line numbers or the order of sets."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_varnames, _literal(value.co_consts)
    if isinstance(value, dict):
        return _literal(list(value.items()))
    if isinstance(value, list | tuple):
        return [_literal(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(ascii(_literal(item)) for item in value)
    return value if isinstance(value, str | bytes | int | float | None) else type(value).__name__


def _assignments(namespace: dict[str, Any], name: str, seen: set[str]) -> Iterator[str]:
    """The statements that assign to a module's name, or to a class's attributes, and those on which they depend."""
    if name in seen:
        return
    seen.add(name)
    for statement in _assignments_by_name(_source(namespace)).get(name, ()):
        yield ast.dump(statement)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                yield from _assignments(namespace, node.id, seen)


def _source(namespace: dict[str, Any]) -> str:
    file = namespace.get("__file__") or ""
    linecache.checkcache(file)
    return "".join(linecache.getlines(file)) if file.endswith(".py") else ""


@functools.lru_cache(16)
def _assignments_by_name(source: str) -> dict[str, list[ast.stmt]]:
    by_name: dict[str, list[ast.stmt]] = {}
    try:
        statements = ast.parse(source).body
    except SyntaxError:  # the file has been edited since it was imported
        return by_name
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            by_name[statement.name] = [line for line in statement.body if isinstance(line, ast.Assign | ast.AnnAssign)]
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for node in (node for target in targets for node in ast.walk(target)):
                if isinstance(node, ast.Name):
                    by_name.setdefault(node.id, []).append(statement)
    return by_name
