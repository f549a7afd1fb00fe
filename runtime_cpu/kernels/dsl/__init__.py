"""The layer under the kernels: vector types, raw memory, and the compiler that lowers them."""
