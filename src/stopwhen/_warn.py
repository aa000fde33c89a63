"""The class of every warning that the library gives."""

import warnings


class StopwhenWarning(UserWarning):
    """Warns that a policy cannot work as written. The text gives the consequence and the fix."""


def warn(text: str, stacklevel: int = 2) -> None:
    warnings.warn(text, StopwhenWarning, stacklevel=stacklevel + 1)
