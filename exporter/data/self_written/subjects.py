"""Subjects for documents. The model lists members of a category, and then things related to those."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from exporter.data.self_written import openings
from exporter.data.self_written.generation import Request, Script
from runtime_cpu.text.vocabulary import Vocabulary

_LIST_ITEMS = 5
_NAME_TOKENS = 9
_TEMPERATURE = 0.8
_BRANCH_SHARE = 0.4
_NAME_END = re.compile(r"""[,:;(\n]| [-–—]|(?<=[^\s*`])["”*`]|(?<=\w\w\w)\.""")
_NAME = re.compile(r"\w[\w.'’+#-]+(?: [\w.'’+#-]+){0,4}")


@dataclass(frozen=True)
class Group:
    """What can be asked about one member can be asked about all."""

    category: str
    members: list[str]


def parse_name(item: str) -> str | None:
    """The name that an item of a list starts with. None if it is cut short, or is no name."""
    name, *rest = _NAME_END.split(item, maxsplit=1)
    name = name.strip(' "“*`')
    return name if rest and _NAME.fullmatch(name) else None


class Subjects:
    """The model lists more whenever none is left that has not been taken."""

    def __init__(self, categories: Sequence[str], vocabulary: Vocabulary, chooser: random.Random) -> None:
        self._categories = cycle(chooser.sample(categories, len(categories)))
        self._vocabulary = vocabulary
        self._chooser = chooser
        self._seen: set[str] = set()
        self._unused: list[str] = []
        self._used: list[str] = []
        self._unused_groups: list[Group] = []

    def take(self) -> Script[str]:
        if not self._unused:
            if self._used and self._chooser.random() < _BRANCH_SHARE:
                relation = self._chooser.choice(openings.RELATIONS)
                yield from self._list(relation.format(self._chooser.choice(self._used)))
            else:
                yield from self._list_next_category()
        if not self._unused:
            return next(self._categories)
        subject = self._unused.pop(self._chooser.randrange(len(self._unused)))
        self._used.append(subject)
        return subject

    def take_group(self) -> Script[Group | None]:
        if not self._unused_groups:
            yield from self._list_next_category()
        return self._unused_groups.pop() if self._unused_groups else None

    def _list_next_category(self) -> Script[None]:
        category = next(self._categories)
        names = yield from self._list(f"{self._chooser.choice(openings.RENOWN)} {category}")
        if names:
            self._unused_groups.append(Group(category, names))

    def _list(self, description: str) -> Script[list[str]]:
        """An item at a time, so that no steps go to the remarks that the model would add to each name."""
        names: list[str] = []
        for _ in range(_LIST_ITEMS):
            page = openings.LIST.format(description) + "".join(f" {name}\n-" for name in names)
            reply = yield Request(
                self._vocabulary.encode(page), _NAME_TOKENS, _TEMPERATURE, until=_NAME_END, is_note=True
            )
            name = parse_name(self._vocabulary.decode(reply))
            if not name or name in names:
                continue
            names.append(name)
            if name.casefold() not in self._seen:
                self._seen.add(name.casefold())
                self._unused.append(name)
        return names
