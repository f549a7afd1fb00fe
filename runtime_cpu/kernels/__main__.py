"""`python -m runtime_cpu.kernels PREFIX TRIPLE CPU FEATURES` writes the kernels' object file to standard output."""

import sys

from runtime_cpu.kernels.dsl.compiler import emit
from runtime_cpu.kernels.engine import advance, begin, load
from runtime_cpu.kernels.ops.bandwidth import read
from runtime_cpu.kernels.ops.sampling import sample
from runtime_cpu.kernels.schedule import assist, run

prefix, triple, cpu, features = sys.argv[1:]
sys.stdout.buffer.write(emit([load, begin, advance, assist, sample, run, read], prefix, triple, cpu, features))
