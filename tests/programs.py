"""Run the installed programs."""

import json
import subprocess
import sys
from pathlib import Path


def command(program, *arguments, **options):
    return subprocess.run(
        [Path(sys.executable).with_name(program), *arguments], capture_output=True, text=True, **options
    )


def figures(*arguments):
    result = command(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
