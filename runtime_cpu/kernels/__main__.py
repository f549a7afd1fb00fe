"""`python -m runtime_cpu.kernels TRIPLE CPU FEATURES` writes the kernels' object file to standard output."""

import sys

from runtime_cpu.kernels.compiler import emit
from runtime_cpu.kernels.schedule import assist, run

triple, cpu, features = sys.argv[1:]
sys.stdout.buffer.write(emit([run, assist], triple, cpu, features))
