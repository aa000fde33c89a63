"""What a run or a plain team knows of the `RunHandle`s that it was started in. `_run/_handle.py` has the class."""

from __future__ import annotations

from typing import Any, Protocol

from .._context import Variable, new_variable
from ._progress import Progress
from ._record import StopRecord


class Handled(Protocol):
    """What a handle needs of its runs."""

    @property
    def last_stop(self) -> StopRecord | None: ...

    def progress(self) -> Progress: ...

    def wake(self) -> None: ...

    def note_activity(self, waits: int = 0, *, in_parents: bool = True) -> None: ...


class Handle(Protocol):
    """What a run needs of its handles. `HandledRuns` says what each method means."""

    #: The `stop_when` block whose handle it is, if any.
    block: Any

    def binds_caller(self) -> bool: ...

    def attach(self, run: Handled, *, is_inner: bool | None) -> None: ...

    def detach(self, run: Handled) -> None: ...

    def record(self, run: Handled) -> None: ...

    def list_stop(self, record: StopRecord) -> None: ...

    def pressed(self, *, within_turn: bool) -> StopRecord | None: ...

    def is_first_to_hear(self) -> bool: ...


entered: Variable[tuple[Handle, ...]] = new_variable("stopwhen_handles", default=())
