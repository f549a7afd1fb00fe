"""Run one of our own modules in a fresh interpreter."""

import os
import subprocess
import sys


def run_module(module: str, *arguments: str, **environment: str) -> bytes:
    """Its standard output. It finds packages where this process does, and not in the working folder."""
    variables = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-P", "-m", module, *arguments], env=variables, stdout=subprocess.PIPE)
    if result.returncode:
        raise ChildProcessError(f"{module} failed with status {result.returncode}")
    return result.stdout
