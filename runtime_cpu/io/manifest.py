"""The JSON record that travels with a model for a stock runtime, whose own format has no place for these facts."""

import json
from typing import NotRequired, TypedDict, get_args, get_origin, get_type_hints, is_typeddict

from runtime_cpu.errors import InputError, require
from runtime_cpu.io.figures import Description


class Manifest(TypedDict):
    format_version: NotRequired[int]
    """1 if absent."""
    stop_ids: list[int]
    special_tokens: dict[str, str]
    kv_bytes_per_token: int
    weights_ram_bytes: NotRequired[int]
    """Where they are not simply the file's bytes."""
    model: Description


def _has_type(value: object, kind: type) -> bool:
    """For parsed JSON."""
    if is_typeddict(kind):
        if not isinstance(value, dict) or not value.keys() >= kind.__required_keys__:  # type: ignore[attr-defined]
            return False
        return all(_has_type(value[key], field) for key, field in get_type_hints(kind).items() if key in value)
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_has_type(item, get_args(kind)[0]) for item in value)
    if get_origin(kind) is dict:
        return isinstance(value, dict) and all(_has_type(item, get_args(kind)[1]) for item in value.values())
    return isinstance(value, kind)


def parse_manifest(text: str | bytes, latest_version: int) -> Manifest:
    try:
        manifest = json.loads(text)
    except ValueError as error:
        raise InputError(f"its manifest is damaged ({error})") from error
    require(isinstance(manifest, dict), "its manifest is damaged")
    version = manifest.get("format_version", 1)
    is_known = version in range(1, latest_version + 1)
    require(is_known, f"its format version is {version}; this release reads up to {latest_version}")
    require(_has_type(manifest, Manifest) and manifest["model"]["original_parameters"] > 0, "its manifest is damaged")
    return manifest
