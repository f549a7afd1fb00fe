"""The runtime, written in Python over vector primitives and compiled by Numba and LLVM to one object file.

Only the process that `runtime_cpu.native.library` starts for compiling imports this package.
"""
