"""The primitives of the instruction set being compiled, which SVDLLM_ISA names. Each module here gives:

WIDTH          bytes in an integer vector
FLOAT_SUMS     how many 16-float sums fit in registers beside their operands
PANEL          the row vectors and tokens whose int32 sums fit in registers
dot            int32 sums + four unsigned weights × four signed activations in each lane
small_dot      optionally, a `SmallDot` that is faster for levels below 16
look_up        a 16-byte table, repeated across the vector, indexed by bytes below 16
widen, narrow  float16 bits to float32 and back, 16 at a time
pause          what to do while spinning
e8p_unpacker   optionally, its own two kernels for an `Unpacker` of E8P
"""

import os
from importlib import import_module
from typing import Any

chosen: Any = import_module(f"{__name__}.{os.environ['SVDLLM_ISA']}")
