"""A user's function as a setting: its name, its options, and calling it with the inputs that it names."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, JsonValue, PlainSerializer, ValidatorFunctionWrapHandler, WrapValidator

from lightrft_like.config.importing import PassedFunction, import_function
from lightrft_like.errors import UserError, suggestion

_SCIENTIFIC_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d{1,2}")


def _name_or_function(value: Any, validate_text: ValidatorFunctionWrapHandler) -> str:
    if isinstance(value, PassedFunction):
        return value
    return PassedFunction.of(value) if callable(value) else validate_text(value)


def _with_numbers(value: Any) -> Any:
    """YAML 1.1 reads 1e-6 as text. Our own fields have a type that mends this, but a user's options have none."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return float(value) if isinstance(value, str) and _SCIENTIFIC_NUMBER.fullmatch(value) else value


# A built-in name, module:function or file.py:function. From Python it may be the function itself.
FunctionName = Annotated[str, WrapValidator(_name_or_function), PlainSerializer(str, return_type=str)]
FunctionOptions = Annotated[dict[str, JsonValue], AfterValidator(_with_numbers)]


class UserFunction:
    """Its signature is checked at once, so that a mistake shows before any model is loaded."""

    def __init__(
        self,
        name: str,
        key: str,
        basic_inputs: Sequence[str],
        further_inputs: Sequence[str] = (),
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`key` is the setting that names the function, and `options` are the value of `{key}_kwargs`.

        The function gets the inputs that it names. With `**kwargs` it also gets all basic inputs.
        """
        self.name = name
        self.key = key
        self.function = import_function(name, key)
        self.options = dict(options or {})

        parameters = inspect.signature(self.function).parameters.values()
        named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        catch_all = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        available = [*basic_inputs, *further_inputs]
        self.inputs = {name for name in available if name in named or (catch_all and name in basic_inputs)}
        self._check_options(named, catch_all, available)
        for parameter in parameters:
            self._check_is_supplied(parameter, available)

    def __call__(self, **inputs: Any) -> Any:
        wanted = {name: value for name, value in inputs.items() if name in self.inputs}
        return self.function(**wanted, **self.options)

    def _check_options(self, named: list[str], catch_all: str | None, available: list[str]) -> None:
        takes_any = catch_all is not None and not catch_all.startswith("_")  # `**_` would swallow a misspelt option
        for option in self.options:
            setting = f"{self.key}_kwargs.{option}"
            if option in available:
                raise UserError(f"{setting}: the trainer supplies '{option}', so give the option another name")
            if option not in named and not takes_any:
                known = [name for name in named if name not in available]
                raise UserError(f"{setting}: '{self.name}' has no such parameter.{suggestion(option, known)}")

    def _check_is_supplied(self, parameter: inspect.Parameter, available: list[str]) -> None:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_variadic or parameter.default is not parameter.empty:
            return
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise UserError(f"{self.key}: '{self.name}' must take '{parameter.name}' as a keyword argument")
        if parameter.name not in self.inputs and parameter.name not in self.options:
            raise UserError(
                f"{self.key}: '{self.name}' needs '{parameter.name}', which is neither one of its options nor one of "
                f"the inputs {', '.join(available)}.{suggestion(parameter.name, available)}"
            )
