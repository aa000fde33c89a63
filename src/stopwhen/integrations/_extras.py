import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any


@contextmanager
def requires(extra: str, *packages: str) -> Iterator[None]:
    """Around an integration's imports: say what to install if one is missing."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This integration needs stopwhen's `{extra}` extra ({error}). Run: pip install {' '.join(packages)}"
        ) from error


def require_private_names(package: str, tested: str, names: Mapping[Any, str]) -> None:
    """Say so if the installed `package` lacks one of `names`, given as words for each class, module or object.

    An owner may be given as "module:name", where it may be missing too.
    """
    for owner, words in names.items():
        label = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
        if isinstance(owner, str):
            try:
                owner = pkgutil.resolve_name(owner)
            except (ImportError, AttributeError):
                owner = None
        for name in words.split():
            if not _has(owner, name):
                raise RuntimeError(
                    f"{package} {version(package)} has no {label}.{name}, "
                    f"which stopwhen needs. Upgrade stopwhen, or run: pip install '{package}=={tested}'"
                )


def _has(owner: Any, name: str) -> bool:
    """A class also has the fields that it declares, and the attributes that its `__init__` sets."""
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(kind)
        or name in getattr(getattr(inspect.unwrap(kind.__init__), "__code__", None), "co_names", ())
        for kind in getattr(owner, "__mro__", ())
    )
