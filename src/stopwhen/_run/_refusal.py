"""The error for a model call that a stop refuses or cuts, and how to know it again once frameworks have wrapped it."""

from __future__ import annotations

import functools
import re
import sys
from traceback import extract_tb
from types import TracebackType
from typing import Any

from .._policy._record import StopRecord
from ._interrupt import Interrupted

#: These libraries retry any error from a model call that is not one of their own.
_SDK_ERRORS = {"openai": "OpenAIError", "anthropic": "AnthropicError", "langchain_core.exceptions": "ModelError"}
_INSTALLED_PACKAGE = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\]+)")
_LONGEST_CHAIN = 32


class Refusal(Interrupted):
    """An `Interrupted` for a model call. `refusal` also makes it an error of each loaded SDK, so that none retries."""

    #: The text so far of a reply that was cut. litellm would report an attribute `text` in place of the reason.
    cut_text = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Interrupted, self.args, {"started": self.started, "last_stop": self.last_stop}


def refusal(stop: StopRecord | None, *, started: bool) -> Refusal:
    """Make the error for a refused or cut call. Without a `stop`, a condition has raised an error."""
    bases = (getattr(sys.modules.get(module), name, None) for module, name in _SDK_ERRORS.items())
    error = _kind(*filter(None, bases))("A condition failed, so the run was stopped" if stop is None else stop.reason)
    error.started, error.last_stop = started, stop
    return error


@functools.cache
def _kind(*bases: type) -> type[Refusal]:
    return type("Interrupted", (Refusal, *bases), {"__module__": "stopwhen"})


def refusal_behind(
    error: BaseException, latest: Refusal | None, caught_at: TracebackType | None = None
) -> Refusal | None:
    """Give the refusal that `error` is or wraps, or None if `error` is the user's own.

    A library's wrapper gives the refusal as its cause, or quotes it. An error of the user's code may do the same, so
    only the place where it was raised tells the two apart: the user's code is not installed, or is in the package of
    `caught_at`.
    """
    if latest is None:
        return None
    reason, link, is_quoted = str(latest).partition("\n")[0], error, False
    for _ in range(_LONGEST_CHAIN):
        if isinstance(link, Refusal):
            return link
        if hasattr(link, "subgroup"):  # an exception group, also the backport for Python 3.10
            found = [refusal_behind(part, latest, caught_at) for part in getattr(link, "exceptions")]  # noqa: B009
            return found[0] if all(found) else None
        if not is_from_a_library(link, caught_at):
            return None
        quotes = reason in str(link).partition("\n")[0]
        is_quoted |= quotes
        inner = link.__cause__ or (link.__context__ if quotes else None)
        if inner is None:
            return latest if is_quoted else None  # AutoGen keeps only the text
        link = inner
    return None


def is_from_a_library(error: BaseException, caught_at: TracebackType | None) -> bool:
    """Say whether an exception was raised by an installed package, other than the one in which it was caught."""
    own_package = caught_at and _package(extract_tb(caught_at, limit=1)[0].filename)
    places = extract_tb(error.__traceback__, limit=-1)
    return isinstance(error, Exception) and not (places and _package(places[0].filename) in (None, own_package))


def _package(filename: str) -> str | None:
    found = _INSTALLED_PACKAGE.search(filename)
    return found and found[1]
