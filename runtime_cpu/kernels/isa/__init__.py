"""The primitives of the instruction set being compiled, which SVDLLM_ISA names. Each module here gives:

WIDTH          bytes in an integer vector
FLOAT_SUMS     how many 16-float sums fit in registers beside their operands
PANEL          the row vectors and tokens whose int32 sums fit in registers
SHIFTED        the narrowest type of integer that vectors shift
four           (x, i): word i of the activations in every lane
dot            int32 sums + four weights × four signed activations in each lane
SIGNED         whether `dot` takes the weights as signed
small_dot      a `SmallDot` that is faster for levels of at most SMALL_BITS, if that is not 0
matrix_dot     optionally, int32 sums [2, 2] + signed bytes [2, 8] × signed bytes [2, 8]ᵀ
look_up        a 16-byte table, repeated across the vector, indexed by bytes below 16
widen, narrow  float16 bits to float32 and back, 16 at a time
pause          what to do while spinning
e8p_unpacker   optionally, its own two kernels for an `Unpacker` of E8P
"""

import os
from importlib import import_module
from typing import Any

chosen: Any = import_module(f"{__name__}.{os.environ['SVDLLM_ISA']}")
