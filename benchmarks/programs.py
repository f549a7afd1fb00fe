"""Run programs, ours from any checkout, and measure them from outside."""

import json
import os
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

THIS_CHECKOUT = Path(__file__).parents[1]
_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    """From its start to its exit."""
    peak_rss_bytes: int

    def json(self) -> Any:
        return json.loads(self.output)


def run(*command: object, checkout: Path = THIS_CHECKOUT) -> Finished:
    """Raises if the program fails. Python programs import our packages from `checkout`."""
    words = [str(word) for word in command]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    return Finished(output, time.perf_counter() - start, usage.ru_maxrss * _BYTES_PER_RSS_UNIT)


def run_ours(program: str, *arguments: object, checkout: Path = THIS_CHECKOUT) -> Finished:
    """`svdllm` or `svdllm-export`, from a checkout that need not be installed, on this environment's libraries."""
    scripts = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]["scripts"]
    module, function = scripts[program].split(":")
    return run(sys.executable, "-P", "-c", f"import {module}; {module}.{function}()", *arguments, checkout=checkout)


def in_fresh_process[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """So that its memory and its imports are its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
