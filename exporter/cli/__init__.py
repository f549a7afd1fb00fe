"""The two programs. Each command imports what it needs when it runs, so that `--help` is instant."""

import os
from collections.abc import Callable
from typing import Any

import typer

from exporter.cli import bench, evaluate, export, inspect, run, sdk
from exporter.cli.arguments import StrictCommand
from exporter.cli.process import as_program
from exporter.cli.shared import Version


def _main(commands: dict[str, Callable[..., Any]], **settings: Any) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its warnings are about uses that we do not make
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **settings)
    for name, command in commands.items():
        app.command(name, cls=StrictCommand)(command)
    with as_program():
        app(help_option_names=["-h", "--help"])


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
