"""Show a reply that is being streamed to the conditions that ask for it."""

from __future__ import annotations

from collections.abc import Iterable

from .._ledger._calls import Call
from .._policy._chunks import Kind, Parts, checks_chunks, has_users_chunk_rule, listener
from ._live_run import LiveRun
from ._span import is_in_condition


class Stream:
    """Feeds one reply to the conditions of those runs that read streams. The value is false if none does."""

    def __init__(self, runs: Iterable[LiveRun], source: str) -> None:
        runs = () if is_in_condition() else runs
        leaves = [(run, leaf) for run in runs for leaf in run.evaluator.readers_of_stream(source)]
        self._watchers = [leaf.condition for _, leaf in leaves if leaf.traits.watches_activity]
        self._listeners = [
            (run, leaf, listener(leaf.condition, source)) for run, leaf in leaves if checks_chunks(leaf.condition)
        ]
        #: The run that this stream has stopped.
        self.stopped: LiveRun | None = None

    def __bool__(self) -> bool:
        return bool(self._listeners or self._watchers)

    def feed_whole(self, parts: Parts) -> None:
        """Show users' guards a reply that was not streamed, so that they cannot miss it.

        A built-in would come too late.
        """
        self._listeners = [one for one in self._listeners if has_users_chunk_rule(one[1].condition)]
        for kind, text in parts:
            self.feed(kind, text)

    def feed(self, kind: Kind | None, text: str) -> None:
        """Take one piece. Output that has no kind, such as sound, only shows that the stream is alive."""
        for condition in self._watchers:
            condition.note_activity()
        if kind is None:
            return
        for run, leaf, listen in self._listeners:
            if leaf.record is None and not run.state.is_closed:
                try:
                    record = listen(kind, text)
                    if record is None:
                        continue
                    with run.stepper.lock:
                        run.evaluator.fire_in_stream(leaf, record)
                except Exception as error:
                    run.state.fail(error)
                    run.state.cut(by_stream=True)
                    run.react()
                if run.state.is_cut_by_stream:
                    self.stopped, self._listeners = run, []
                    return


def is_watched(run: LiveRun) -> bool:
    """Say whether a condition of that run, or of one around it, reads streams or watches for idling."""
    return any(one.evaluator.stream_readers for one in (run, *run.parents.runs))


def wants_chunks(run: LiveRun) -> bool:
    """Say whether a driver should report chunks: for a condition, or to charge a stream that is cut."""
    return any(one.evaluator.stream_readers or one.evaluator.limits_spend for one in (run, *run.parents.runs))


def add_chunk(
    run: LiveRun, call: Call | None, text: str, kind: Kind = "text", source: str | None = None, input_tokens: int = 0
) -> None:
    """Report a piece of a reply, before the user sees it. Raises `Interrupted` if the piece ends the run."""
    if call is None or call.is_in_http or not (text or input_tokens):  # HTTP sees more of it
        return
    streams = call.streams = call.streams or {}
    if run not in streams:  # two policies on one agent both report it, and each run must hear it once
        runs = [one for one in (run, *run.parents.runs) if one not in streams]
        streams.update(dict.fromkeys(runs))
        streams[run] = Stream(runs, source or run.meter.speaker)
    if (stream := streams[run]) is None:
        return
    run.is_streaming = True
    run.meter.note_chunk(text, source or run.meter.speaker, input_tokens)
    stream.feed(kind if text else None, text)
    if (stopped := stream.stopped) is not None:
        run.parents.take_refusal(stopped, error := stopped.refuse(started=True))
        raise error


def add_whole_reply(run: LiveRun, call: Call, parts: Parts, source: str) -> None:
    """Show a reply that has ended to the runs that have seen none of it, in HTTP or in chunks."""
    if is_watched(run) and not call.is_in_http:
        stream = Stream([one for one in (run, *run.parents.runs) if one not in (call.streams or ())], source)
        stream.feed_whole(parts)
        if stream.stopped is not None:
            run.parents.stop_if_parent_stopped(stream.stopped, is_refused=True)
