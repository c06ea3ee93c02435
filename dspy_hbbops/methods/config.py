"""A method's settings as JSON data, which identify it in a journal."""

import dataclasses
import re
from typing import Any

# The key of a dataclass field's metadata that gives its stored name, so that the field can be renamed.
CONFIG_KEY = "config_key"
MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def build_config(component: Any) -> dict[str, Any]:
    """Return the component's class name under "type", with its dataclass fields or its public scalar attributes."""
    if dataclasses.is_dataclass(component):
        fields = [field for field in dataclasses.fields(component) if field.repr]
        settings = {field.metadata.get(CONFIG_KEY, field.name): getattr(component, field.name) for field in fields}
    else:
        settings = {
            name: value
            for name, value in vars(component).items()
            if not name.startswith("_") and isinstance(value, str | int | float | tuple | None)
        }
    return {**{name: _encode_setting(value) for name, value in settings.items()}, "type": type(component).__qualname__}


def flatten_config(name: str, config: Any) -> dict[str, Any]:
    """Return one entry for each setting, such as `method.proposer.random_share`."""
    if not isinstance(config, dict):
        return {name: config}
    entries: dict[str, Any] = {}
    for key, value in config.items():
        entries |= flatten_config(f"{name}.{key}", value)
    return entries


def _encode_setting(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [_encode_setting(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return build_config(value)
    return MEMORY_ADDRESS.sub("", repr(value))
