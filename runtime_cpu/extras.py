"""Import a package that only an optional extra installs."""

from importlib import import_module
from typing import Any

from runtime_cpu.errors import InputError


def extra(module: str, name: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"this needs the {name} extra: pip install 'svdllm-export[{name}]' ({error})") from error
