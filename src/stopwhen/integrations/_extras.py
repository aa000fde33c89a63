from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def requires(extra: str, *packages: str) -> Iterator[None]:
    """Around an integration's imports: say what to install if one is missing."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This integration needs stopwhen's `{extra}` extra ({error}). Run: pip install {' '.join(packages)}"
        ) from error
