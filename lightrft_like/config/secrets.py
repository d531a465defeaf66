"""Passwords and tokens in a configuration. They print and serialise as a mask, unless the caller asks for the value."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, PlainSerializer, Secret, SecretStr, SerializationInfo

from lightrft_like.errors import MASK, UserError, masked_url

WITH_SECRETS = {"with_secrets": True}  # the serialisation context that gives real values
_HANDOVER_VARIABLE = "LIGHTRFT_SWEEP_SETTINGS"
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_SECRET_NAME = re.compile(r"(^|[._-])(token|(api)?keys?|password|passwd|credentials?|auth|authorization)$|secret")
_VOCABULARY_TOKEN = re.compile(r"(^|[._-])(bos|eos|pad|unk|sep|cls|mask|start|end|stop|image|video|audio)_token$")


class SecretUrl(Secret[str]):
    """Shows its host and path, so that a message can still say which server is meant."""

    def _display(self) -> str:
        return masked_url(self.get_secret_value())


def _map_values(tree: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    """`change` gets each value in the dicts and lists, after the key that it stands under."""
    if isinstance(tree, Mapping):
        return {key: _map_values(value, str(key), change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_map_values(value, name, change) for value in tree]
    return change(name, tree)


def _as_secret(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if _SECRET_NAME.search(name.lower()) and not _VOCABULARY_TOKEN.search(name.lower()):
        return SecretStr(value)
    if _URL.match(value) and (masked_url(value) != value or MASK in value):
        return SecretUrl(value)
    return value


def hidden(tree: Any, name: str = "") -> Any:
    """Plain values, with a mask for whatever is a secret or looks like one. `name` is the key of the whole tree."""

    def hide(name: str, value: Any) -> Any:
        value = _as_secret(name, value)
        return str(value) if isinstance(value, Secret | SecretStr) else value

    return _map_values(tree, name, hide)


def revealed(tree: Any, key: str) -> Any:
    """The real values of the setting `key`, for the client that needs them."""
    if isinstance(tree, Mapping):
        return {name: revealed(value, f"{key}.{name}") for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [revealed(value, key) for value in tree]
    if not isinstance(tree, Secret | SecretStr):
        return tree
    if MASK in tree.get_secret_value():
        raise UserError(
            f"{key}: a stored configuration has {MASK} in place of a secret. "
            f"Give the whole value again with --{key} VALUE, or use your own configuration file."
        )
    return tree.get_secret_value()


def _unwrapped(_name: str, value: Any) -> Any:
    return value.get_secret_value() if isinstance(value, Secret | SecretStr) else value


def _serialised(tree: Any, info: SerializationInfo) -> Any:
    return _map_values(tree, "", _unwrapped) if info.context == WITH_SECRETS else hidden(tree)


_SERIALISER = PlainSerializer(_serialised, when_used="json")
Url = Annotated[SecretUrl, _SERIALISER]
# Options of another library. Those that look like a credential, by their name or as a URL, become secrets.
Options = Annotated[dict[str, Any], AfterValidator(lambda options: _map_values(options, "", _as_secret)), _SERIALISER]


def handover_environment(stored: Mapping[str, Any], real: Mapping[str, Any]) -> dict[str, str]:
    """The environment of a process that reads the `stored` configuration, and is to run the `real` one.

    A file would keep the secrets, and every user of the machine can read a command line.
    """
    sections = {name: section for name, section in real.items() if section != stored[name]}
    return {**os.environ, _HANDOVER_VARIABLE: json.dumps(sections)}


def handed_over() -> dict[str, Any]:
    """The overrides that `handover_environment` has left for this process. Its own children do not get them."""
    return json.loads(os.environ.pop(_HANDOVER_VARIABLE, "{}"))
