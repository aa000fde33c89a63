"""Show a reply that is being streamed to the conditions that ask for it."""

from __future__ import annotations

from collections.abc import Iterable

from .._policy._chunks import Kind
from ._lanes import Lanes


class Stream:
    def __init__(self, runs: Iterable[Lanes], source: str) -> None:
        self._listeners = [(run, leaf, leaf.listen(source)) for run in runs for leaf in run.listeners(source)]
        #: The run that this stream has stopped.
        self.stopped: Lanes | None = None

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def hear(self, kind: Kind | None, text: str) -> None:
        for run, leaf, listen in self._listeners:
            if leaf.record is None and not run.closed:
                try:
                    record = listen(kind, text)
                    if record is None:
                        continue
                    run.fire_in_stream(leaf, record)
                except Exception as error:
                    run.fail_in_stream(error)
                if run.is_cut_by_stream:
                    self.stopped, self._listeners = run, []
                    return
