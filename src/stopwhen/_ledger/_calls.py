"""A model call's identity. Several runs and policies may see one call, and each counts it once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any
from weakref import ref

#: Puts calls and ledgers in the order in which they were opened.
serials = itertools.count()

_behind: dict[int, tuple[ref[Any], Call]] = {}


class Call:
    __slots__ = ("counted_by", "paid", "reported_to", "serial")

    def __init__(self) -> None:
        self.serial = next(serials)
        #: The accounts that have been charged.
        self.paid: set[Hashable] = set()
        #: The ledgers that have it, and of those, the ones whose own driver has told of it.
        self.counted_by: set[Any] = set()
        self.reported_to: set[Any] = set()

    def attach(self, message: object) -> None:
        """Note that `message` carries this call's usage, for whoever sees it later. The message is not changed."""
        key, behind = id(message), _behind
        behind[key] = ref(message, lambda _: behind.pop(key, None)), self


def call_behind(message: object) -> Call | None:
    found = _behind.get(id(message))
    return None if found is None else found[1]
