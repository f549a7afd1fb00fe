"""The two programs. Each command imports what it needs when it runs, so that `--help` is instant."""

import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import typer

from exporter import GateError
from exporter.cli import bench, evaluate, export, inspect, run, sdk
from exporter.cli.shared import Version
from runtime_cpu.errors import InputError


def _fail(status: int, message: object) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def _main(commands: dict[str, Callable[..., Any]], **settings: Any) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its warnings are about uses that we do not make
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **settings)
    for name, command in commands.items():
        app.command(name)(command)
    try:
        app(help_option_names=["-h", "--help"])
    except InputError as error:
        _fail(2, error)
    except (GateError, OSError) as error:
        _fail(1, error)
    except MemoryError:
        _fail(1, "out of memory")


def svdllm_export() -> None:
    _main({"svdllm-export": export.command})


def _about(_version: Version = False) -> None:
    """Run, score, time, inspect and ship the models that svdllm-export writes."""


def svdllm() -> None:
    commands: dict[str, Callable[..., Any]] = {
        "run": run.command,
        "eval": evaluate.command,
        "bench": bench.command,
        "inspect": inspect.command,
        "sdk": sdk.command,
    }
    _main(commands, callback=_about, no_args_is_help=True)
