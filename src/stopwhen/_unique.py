"""Ids that are unique across processes, without a system call for each."""

import itertools
import os

_numbers = itertools.count()
_prefix = ""


def unique_id() -> str:
    return f"{_prefix}-{next(_numbers)}"


def _new_prefix() -> None:
    global _prefix
    _prefix = os.urandom(12).hex()


_new_prefix()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_prefix)
