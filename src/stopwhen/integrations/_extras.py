"""Say what is missing when a framework is not installed, or lacks a private name that a feature needs."""

import functools
import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any


@contextmanager
def requires(extra: str, *packages: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that says what to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This integration needs stopwhen's `{extra}` extra ({error}). Run: pip install {' '.join(packages)}"
        ) from error


class Feature:
    """A part of an integration that needs private names of its framework. It is true if they are all there.

    `names` gives them as words for each owner: a class, a module, or "module:name", which may itself be missing.
    `purpose` finishes the sentence "stopwhen needs it ...".
    """

    def __init__(self, package: str, tested: str, purpose: str, names: Mapping[Any, str]) -> None:
        self._package, self._tested, self._purpose, self.names = package, tested, purpose, names

    def __bool__(self) -> bool:
        return _first_missing(self) is None

    def require(self) -> None:
        """Raise `RuntimeError` if the installed version lacks one of the names."""
        if (name := _first_missing(self)) is not None:
            raise RuntimeError(
                f"{self._package} {version(self._package)} has no {name}, which stopwhen needs {self._purpose}. "
                f"Upgrade stopwhen, or run: pip install '{self._package}=={self._tested}'"
            )


@functools.cache
def _first_missing(feature: Feature) -> str | None:
    """Give the first of a feature's names that the installed release lacks, or None."""
    for owner, words in feature.names.items():
        label = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
        if isinstance(owner, str):
            try:
                owner = pkgutil.resolve_name(owner)
            except (ImportError, AttributeError):
                owner = None
        for name in words.split():
            if not _has(owner, name):
                return f"{label}.{name}"
    return None


def _has(owner: Any, name: str) -> bool:
    """Say whether an object has an attribute. A class also has its fields, and what its `__init__` sets."""
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(kind)
        or name in getattr(getattr(inspect.unwrap(kind.__init__), "__code__", None), "co_names", ())
        for kind in getattr(owner, "__mro__", ())
    )
