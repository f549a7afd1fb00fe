"""How much time and memory a chat template may use. It comes with the model, so it is untrusted code.

Sizes are in characters, and an item of a list or mapping counts as `ITEM_SIZE` more.
"""

import re
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runtime_cpu.errors import InputError, require

MAX_SOURCE = 200_000
MAX_SECONDS = 5
"""Of processor time on the rendering thread, so that a busy machine fails no template."""
MAX_VALUE = 2**21
"""The size of any one value, the prompt included. Sixteen times the size of the chat is added."""
MAX_TOTAL = 2**25
"""The size of all values made. Sixty-four times the size of the chat is added."""
MAX_INTEGER_BITS = 2**14
MAX_COMPARISONS = 2**32
"""For one call of the few functions that take quadratic time, since a call cannot be interrupted."""
ITEM_SIZE = 16

_ITEM_BY_ITEM = {"list", "sort", "unique", "join", "map", "select", "reject", "batch", "slice", "groupby"}
_ITEM_BY_ITEM |= {"split", "rsplit", "splitlines"}
"""They can make an object of every character in a text."""
_PERCENT_FLAGS = re.compile(r"[%)]([-#+ \d.*]+)")


class Budget:
    """What is left to one rendering."""

    def __init__(self, inputs: object) -> None:
        self._sizes: dict[int, tuple[object, int]] = {}
        input_size = self.size_of(inputs)
        self._max_value = MAX_VALUE + 16 * input_size
        self._max_total = MAX_TOTAL + 64 * input_size
        self._total = 0
        self._wall_deadline = time.monotonic() + MAX_SECONDS
        self._deadline = time.thread_time() + MAX_SECONDS

    def size_of(self, value: object) -> int:
        """About the length of its text: a list that holds another twice counts it twice."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if isinstance(value, range):
            return ITEM_SIZE * len(value)
        if not isinstance(value, Collection):
            return 0
        if id(value) not in self._sizes:
            items = [*value, *value.values()] if isinstance(value, Mapping) else value
            size = ITEM_SIZE * len(value) + sum(map(self.size_of, items))
            self._sizes[id(value)] = (value, size)  # holding the value keeps its id from being reused
        return self._sizes[id(value)][1]

    def check_time(self) -> None:
        # The wall clock is cheaper to read, and never behind.
        if time.monotonic() > self._wall_deadline and time.thread_time() > self._deadline:
            raise InputError(f"it ran for more than {MAX_SECONDS} seconds")

    def check_size(self, size: int) -> None:
        if size > self._max_value:
            raise InputError(f"it makes a value of more than {self._max_value:,} characters")

    def spend(self, size: int) -> None:
        self.check_time()
        self._total += size
        if self._total > self._max_total:
            raise InputError(f"it makes more than {self._max_total:,} characters in all")

    def charge[T](self, value: T) -> T:
        """Account for a value that was just made. The items of a container were charged when they were made."""
        size = self.size_of(value)
        self.check_size(size)
        if isinstance(value, range):
            size = 0
        elif isinstance(value, Collection) and not isinstance(value, str):
            size = ITEM_SIZE * (len(value) + 1)
        self.spend(size)
        return value

    def check_operator(self, operator: str, left: Any, right: Any) -> None:
        """Refuse an operation before it makes too large a result."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() + right.bit_length()
            if operator == "**":
                bits = left.bit_length() * right if abs(left) > 1 else 0
            require(bits <= MAX_INTEGER_BITS, f"it makes a number of more than {MAX_INTEGER_BITS:,} bits")
        elif operator == "*" and isinstance(right, int):
            self.check_size(self.size_of(left) * right)
        elif operator == "*" and isinstance(left, int):
            self.check_size(left * self.size_of(right))
        elif operator == "%" and isinstance(left, str):
            self.check_size(self._percent_size(left, right if isinstance(right, tuple) else [right]))

    def check_call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Refuse a filter or a method of `subject` before it makes too large a result, or takes too long."""
        size = self.size_of(subject)
        self.check_size(size)
        if isinstance(subject, str) and name in _ITEM_BY_ITEM:
            self.check_size(size * ITEM_SIZE // 2)
        number = max((abs(value) for value in arguments if isinstance(value, int)), default=0)
        longest = max(map(self.size_of, arguments), default=0)
        comparisons = 0
        match name:
            case "center" | "ljust" | "rjust" | "zfill" | "round":
                self.check_size(number)
            case "batch" | "slice":
                self.check_size(number * (ITEM_SIZE + longest))
            case "indent":
                self.check_size((len(str(subject).splitlines()) + 1) * max(number, longest))
            case "expandtabs":
                self.check_size(subject.count("\t") * number)
            case "replace":
                old, new = map(str, arguments[:2])
                self.check_size(str(subject).count(old) * len(new))
            case "format":
                self.check_size(self._percent_size(str(subject), arguments))
            case "join":
                self.check_size(len(subject) * longest)
            case "translate":
                table = arguments[0].values() if isinstance(arguments[0], Mapping) else arguments[0]
                self.check_size(size * max(map(self.size_of, table), default=0))
            case "wordwrap" | "urlize":
                self.check_size(size * longest)
                comparisons = size**2
            case "striptags" | "pprint":
                comparisons = size**2
            case "sum" if any(isinstance(value, list | tuple) for value in arguments):
                comparisons = size * len(subject)
            case "strip" | "lstrip" | "rstrip" | "trim" | "rfind" | "rindex" | "rsplit" | "rpartition":
                comparisons = size * longest
        require(comparisons <= MAX_COMPARISONS, f"it calls {name} on too large a value")

    def _percent_size(self, form: str, values: Sequence[Any]) -> int:
        """An upper bound on what `form % values` adds to them."""
        flags = " ".join(_PERCENT_FLAGS.findall(form))
        size = total_width(flags)
        if "*" in flags:
            size += sum(abs(value) for value in values if isinstance(value, int))
        for value in values:
            if isinstance(value, Mapping):  # a named value can be used many times
                size += form.count("%(") * max(map(self.size_of, value.values()), default=0)
        return size


def total_width(specification: str) -> int:
    """The sum of the widths and precisions in a format specification."""
    return sum(int(digits) for digits in re.findall(r"\d+", specification))
