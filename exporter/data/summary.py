"""Count what a source of text gave and what was left out, so that nothing vanishes unseen."""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypedDict

from runtime_cpu.errors import require

_MAX_FIELD_NAMES = 20


class Summary(TypedDict):
    description: str
    """The rest, on one line."""
    files: int
    records: int
    chats: int
    """How many of the records are chats."""
    characters: int
    tokens: int
    """In the windows that were cut from the text."""
    skipped: dict[str, int]
    """How many of each kind of thing were left out, such as {"empty records": 3}."""
    unused_fields: list[str]


@dataclass
class Tally:
    """The running counts of one reading of a source."""

    source: str
    files: int = 0
    text_files: int = 0
    records: int = 0
    chats: int = 0
    characters: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    unused_fields: set[str] = field(default_factory=set)
    unreadable: int = 0
    first_problem: str = ""

    def skip(self, what: str, count: int = 1) -> None:
        if count:
            self.skipped[what] += count

    def skip_unreadable(self, problem: str) -> None:
        self.unreadable += 1
        self.first_problem = self.first_problem or problem
        self.skip(f"unreadable records (the first is {self.first_problem})")

    def skip_fields(self, names: Iterable[str]) -> None:
        for name in names:
            if len(self.unused_fields) < _MAX_FIELD_NAMES:
                self.unused_fields.add(name[:40])

    def check(self) -> None:
        """Refuse a source that gave nothing, or whose records are mostly unreadable: what is left would mislead."""
        share = f"{self.unreadable:,} of {self.unreadable + self.records:,} records cannot be read"
        require(self.text_files or self.unreadable <= self.records, f"{self.first_problem} ({share})")
        require(self.characters, "; ".join([f"{self.source} is empty", *self._omissions()]))

    def report(self, tokens: int) -> Summary:
        """Warn on standard error of whatever was left out, and sum up."""
        omissions = self._omissions()
        if os.environ.get("RANK", "0") == "0":
            for omission in omissions:
                print(_one_line(f"warning: {self.source}: {omission}"), file=sys.stderr)
        used = f"{tokens:,} tokens from {self.source}"
        if self.files > 1:
            used += f", {self.files:,} files"
        if self.records:
            used += f", {self.records:,} records ({self.chats:,} chats)"
        return Summary(
            description=_one_line("; ".join([used, *omissions])),
            files=self.files,
            records=self.records,
            chats=self.chats,
            characters=self.characters,
            tokens=tokens,
            skipped={_one_line(what): count for what, count in self.skipped.items()},
            unused_fields=sorted(map(_one_line, self.unused_fields)),
        )

    def _omissions(self) -> list[str]:
        omissions = [f"skipped {what}: {count:,}" for what, count in self.skipped.items()]
        if self.unused_fields:
            omissions.append(f"unused fields: {', '.join(sorted(self.unused_fields))}")
        return omissions


def _one_line(text: str) -> str:
    """Names come from the data, and must not command the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)
