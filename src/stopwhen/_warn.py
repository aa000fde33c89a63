import warnings


class StopwhenWarning(UserWarning):
    """A limit cannot be enforced as written. The text gives the consequence and the fix."""


def warn(text: str, stacklevel: int = 2) -> None:
    warnings.warn(text, StopwhenWarning, stacklevel=stacklevel + 1)
