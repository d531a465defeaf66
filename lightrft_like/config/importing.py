"""Users' own functions, named as module:function or file.py:function."""

import functools
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from lightrft_like.errors import UserError, suggestion


class PassedFunction(str):
    """The name of a function that was passed from Python, which keeps hold of the function itself.

    A stored configuration gets only the name. That could not give back a lambda, or the arguments of a partial.
    """

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "PassedFunction":
        name = cls(name_of(function))
        name.function = function
        return name


def is_import_path(name: str) -> bool:
    if isinstance(name, PassedFunction):
        return True
    location, colon, _ = name.rpartition(":")
    return bool(colon) and (location.endswith(".py") or location.partition(".")[0].isidentifier())


def import_function(name: str, key: str) -> Callable[..., Any]:
    """`key` is the setting that names it."""
    if isinstance(name, PassedFunction):
        return name.function
    if not is_import_path(name):
        raise UserError(f"{key}: expected module:name or file.py:name, not '{name}'")
    location, _, attribute = name.rpartition(":")
    module = (
        _import_file(Path(location).expanduser(), key) if location.endswith(".py") else _import_module(location, key)
    )
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(f"{key}: '{location}' has no function '{attribute}'.{suggestion(attribute, vars(module))}")
    return function


def name_of(function: Any, built_in: Mapping[str, Any] | None = None) -> str:
    """How a stored configuration names a function that was passed from Python."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return name if (built_in or {}).get(name) is function else f"{function.__module__}:{name}"


def _import_module(name: str, key: str) -> ModuleType:
    _search_in(Path.cwd())  # `python -m` looks there, and a console script does not
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the user's module exists, and one of its own imports failed
        raise UserError(f"{key}: there is no module '{name}'") from None


def _import_file(path: Path, key: str) -> ModuleType:
    if not path.is_file():
        raise UserError(f"{key}: the file '{path}' does not exist")
    source = path.read_bytes()
    # An edited file becomes a new module. Functions from one unchanged file share its state, such as a loaded model.
    name = f"{path.stem}_{zlib.crc32(bytes(path.resolve()) + source):x}"
    if name not in sys.modules:
        _search_in(path.resolve().parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Python's loader would take a cached .pyc after an edit that keeps the size, within the same second.
            exec(compile(source, str(spec.origin), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
