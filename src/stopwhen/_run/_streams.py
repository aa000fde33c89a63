"""Show a reply that is being streamed to the conditions that ask for it."""

from __future__ import annotations

from collections.abc import Iterable

from .._policy._chunks import Kind, checks_chunks, listener
from ._lanes import Lanes


class Stream:
    def __init__(self, runs: Iterable[Lanes], source: str) -> None:
        leaves = [(run, leaf) for run in runs for leaf in run.listeners(source)]
        self._watchers = [leaf.condition for _, leaf in leaves if leaf.traits.watches_activity]
        self._listeners = [
            (run, leaf, listener(leaf.condition, source)) for run, leaf in leaves if checks_chunks(leaf.condition)
        ]
        #: The run that this stream has stopped.
        self.stopped: Lanes | None = None

    def __bool__(self) -> bool:
        return bool(self._listeners or self._watchers)

    def hear(self, kind: Kind | None, text: str) -> None:
        """Output that has no kind, such as sound, only shows that the stream is alive."""
        for condition in self._watchers:
            condition.note_activity()
        if kind is None:
            return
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
