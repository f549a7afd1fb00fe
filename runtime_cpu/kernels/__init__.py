"""The runtime, written in Python over vector primitives and compiled by Numba and LLVM to one object file.

dsl         vectors, raw memory and the compiler
records     the flat records that everything below reads
isa         the primitives of each instruction set
formats     how each number format's codes unpack
ops         the operators: matrix products, attention, norms, sampling
tasks       one thread's share of an operator
schedule    how threads run a list of tasks
plan        from a file's tensors to that list
engine      the entry points

Each imports only those above it. Running a model imports `records` alone: the rest is for the process that
`runtime_cpu.native.library` starts for compiling.
"""
