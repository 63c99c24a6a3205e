"""Reads `--config`: a YAML mapping from flags to their values. No error quotes a value."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from minidsv4.cli.flags import Settings, field_name
from minidsv4.errors import StartupError

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_config_file(path: str, names: Collection[str], switches: Collection[str]) -> Settings:
    """`names` are those of all settings, and `switches` those of the ones that are on or off."""
    settings: Settings = {}
    for key, value in _read_mapping(path).items():
        name = field_name(key)
        is_negated = name.startswith("no_") and name.removeprefix("no_") in switches
        if is_negated:
            name = name.removeprefix("no_")
        if name not in names:
            first_word, *_ = re.split(r"[^\w-]", key)  # An API key may have slipped into the rest.
            raise StartupError(f"{path}: {first_word!r} is not a flag here")
        if value in ("null", "~"):
            continue
        if name in switches:
            is_on = BOOLEANS.get(str(value).lower())
            if is_on is None:
                raise StartupError(f"{path}: {key} must be true or false")
            value = is_on != is_negated
        settings[name] = value
    return settings


def _read_mapping(path: str) -> dict[str, Any]:
    try:
        # This loader leaves every scalar a text, as on a command line: `off` and `0123` are words.
        content = yaml.load(Path(path).expanduser().read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" in line {mark.line + 1}" if mark else ""
        raise StartupError(f"{path} is not valid YAML{place}") from None
    if not isinstance(content, dict | None):
        raise StartupError(f"{path} does not hold a mapping from flags to values")
    return content or {}
