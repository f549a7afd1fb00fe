"""The primitives of the instruction set being compiled, which SVDLLM_ISA names. Each module here gives:

WIDTH           bytes in an integer vector
FLOAT_SUMS      how many sums of 16 floats fit in registers beside their operands
PANEL           the weight vectors and tokens whose int32 sums fit in registers
SHIFT_TYPE      the narrowest integer that vectors shift
SIGNED_WEIGHTS  whether dot products take the weights as signed bytes
dot_product     (largest level) → the fastest `DotProduct` that is exact up to that magnitude
broadcast_word  (x, i) → the four int8 activations of word i, in every 32-bit lane
nibble_table    (16 entries) → a kernel that looks up each byte's low nibble
test_bit        (bytes, bit, ones) → `ones` in the bytes that have this bit, and 0 in the others
widen, narrow   float16 bits to float32 and back, 16 at a time
pause           what to do while spinning

These are optional, and a kernel that uses one has a way to do without:

SUMS_IN_MEMORY  true if a panel's 16-bit partial sums leave no registers for its int32 sums
load_behind     (start, end) → the vectors at `start` and one and two bytes before it, in a ring that ends at `end`
matrix_dot      int32 sums [2, 2] + signed bytes [2, 8] × signed bytes [2, 8]ᵀ
long_table      look-ups in up to 64 bytes
bit_matrix      any map of a byte's bits that is linear over GF(2)
"""

import os
from importlib import import_module
from typing import Any

isa: Any = import_module(f"{__name__}.{os.environ['SVDLLM_ISA']}")
