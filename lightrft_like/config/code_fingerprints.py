"""A fingerprint of a user's function, to notice that it was edited between two starts of a run.

It covers the function's bytecode, the user's functions and classes that it refers to, and the module-level
statements that set the other names it reads. So it is blind to comments and to the rest of the file.
It leaves out values that arise while the program runs, such as a counter or a cache.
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
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def code_fingerprint(function: Any) -> str:
    """`function` is any callable: also a class, an object with `__call__`, or a `functools.partial`."""
    parts = list(_Walk(function).describe(function))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


class _Walk:
    def __init__(self, function: Any) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        self.package = _package_of(function)
        self.seen: dict[int, Any] = {}  # it holds on to each object, so that no id is used twice

    def describe(self, value: Any) -> Iterator[Any]:
        if id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if isinstance(value, functools.partial):
            yield _literal(value.args), _literal(value.keywords)
            yield from self.describe(value.func)
        elif inspect.ismethod(value):
            yield from self.describe(value.__func__)
            yield from self.describe(value.__self__)
        elif isinstance(value, property):
            yield from self.describe(value.fget)
        elif isinstance(value, classmethod):
            yield from self.describe(value.__func__)
        elif isinstance(value, dict | list | tuple):  # such as a table of graders
            for item in filter(callable, value.values() if isinstance(value, dict) else value):
                yield from self.describe(item)
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield from self._class(value)
        else:
            yield from self.describe(type(value))
        # Decorators of libraries, such as `functools.cache`, keep the user's function here.
        if callable(value) and inspect.getattr_static(value, "__wrapped__", None):
            yield from self.describe(value.__wrapped__)

    def _is_users(self, package: str, file: str | None) -> bool:
        if package == __name__.partition(".")[0]:
            return False
        return package == self.package or bool(file and not file.startswith(_LIBRARY_FOLDERS))

    def _is_defined_by_user(self, value: Any) -> bool:
        module = sys.modules.get(str(value.__module__))
        return self._is_users(_package_of(value), getattr(module, "__file__", None))

    def _class(self, kind: type) -> Iterator[Any]:
        for base in filter(self._is_defined_by_user, kind.__mro__):
            for member in vars(base).values():
                if callable(member) or isinstance(member, property | classmethod):
                    yield from self.describe(member)
            namespace = getattr(sys.modules.get(base.__module__), "__dict__", {})
            yield from _assignments(namespace, base.__name__, set())

    def _function(self, function: FunctionType) -> Iterator[Any]:
        if not self._is_defined_by_user(function):
            return
        yield _literal(function.__code__), _literal(function.__defaults__), _literal(function.__kwdefaults__)
        namespace = function.__globals__
        instructions = list(_instructions(function.__code__))
        attributes = [step.argval for step in instructions if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
        for name in dict.fromkeys(step.argval for step in instructions if step.opname == "LOAD_GLOBAL"):
            yield from self._global(namespace, name, attributes)
        for name in [name for name, value in namespace.items() if value is function]:
            yield from _assignments(namespace, name, set())  # as in `reward = make_reward(limit=200)`
        for cell in function.__closure__ or ():
            try:
                content = cell.cell_contents
            except ValueError:  # the enclosing function has not set this variable
                continue
            if callable(content):
                yield from self.describe(content)

    def _global(self, namespace: dict[str, Any], name: str, attributes: list[str]) -> Iterator[Any]:
        value = namespace.get(name)
        if not isinstance(value, ModuleType):
            statements = list(_assignments(namespace, name, set()))
            yield from statements
            # A constant that is imported, or set in a notebook, has no statement to stand for it.
            if name.isupper() and not statements and isinstance(value, str | int | float | tuple):
                yield _literal(value)
            yield from self.describe(value)
        elif self._is_users(value.__name__.partition(".")[0], vars(value).get("__file__")):
            for attribute in dict.fromkeys(attributes):
                if attribute in vars(value):
                    others = [other for other in attributes if other != attribute]  # modules may import each other
                    yield from self._global(vars(value), attribute, others)


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", None)).partition(".")[0]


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
    found: dict[str, list[ast.stmt]] = {}
    try:
        statements = ast.parse(source).body
    except SyntaxError:  # the file has been edited since it was imported
        return found
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            found[statement.name] = [line for line in statement.body if isinstance(line, ast.Assign | ast.AnnAssign)]
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for node in (node for target in targets for node in ast.walk(target)):
                if isinstance(node, ast.Name):
                    found.setdefault(node.id, []).append(statement)
    return found
