"""Declare a record that kernels, NumPy and C all read. This module does not import Numba."""

import numpy as np

type Address = int
"""0 means none."""


class RecordType(type):
    @property
    def dtype(cls) -> np.dtype:
        return np.dtype([(name, "f8" if kind is float else "i8") for name, kind in cls.__annotations__.items()])


class Record(metaclass=RecordType):
    """A subclass lists fields of 8 bytes each: a float is a float64, and anything else an int64."""
