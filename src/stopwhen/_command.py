"""The command `stopwhen replay`, which shows what a policy would have done to past runs."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ._compat import AnyCondition
from ._ledger._listed import has_genai_prices
from ._ledger._pricing import Pricing, dollars
from ._parsing import parse_policy
from ._plain import one_line
from ._replay._files import Found, runs_in
from ._replay._replay import Replay, replay_one, transcript_of

_SECONDS_BETWEEN_REPORTS = 2.0
_ROW = "{:<28} {:>8} {:>7} {:>6} {:>10} {:>11}  {}"


@dataclass
class _Total:
    runs: int = 0
    stopped: int = 0
    messages: int = 0
    messages_saved: int = 0
    tokens_saved: int = 0
    #: The dollars saved in the runs that have a price, and how many runs have none.
    usd_saved: float = 0.0
    unpriced: int = 0
    errors: int = 0

    def add(self, result: Replay) -> None:
        self.runs += 1
        self.stopped += result.stopped
        self.messages += result.messages
        self.messages_saved += result.messages_saved
        self.tokens_saved += result.tokens_saved
        self.usd_saved = round(self.usd_saved + (result.usd_saved or 0), 12)
        self.unpriced += result.usd_saved is None


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


class _Table:
    """Prints the results as a table for people, one row for each run."""

    def __init__(self) -> None:
        self._without_usage = 0

    def begin(self, policy: AnyCondition) -> None:
        print(_ROW.format("run", "messages", "kept", "saved", "tokens", "dollars", "reason"))

    def add(self, file: str, place: str, result: Replay | str) -> None:
        if isinstance(result, Replay):
            name = one_line(f"{file}:{place.partition(' ')[2]}" if place else file)
            usd = "?" if result.usd_saved is None else dollars(result.usd_saved)
            has_no_usage = result.usd_saved is None and not result.tokens_saved
            self._without_usage += has_no_usage
            tokens = "?" if has_no_usage else result.tokens_saved
            figures = result.messages, result.messages - result.messages_saved, result.messages_saved
            print(_ROW.format(name, *figures, tokens, usd, one_line(result.reason or "not stopped", 300)))

    def end(self, total: _Total) -> None:
        tokens = "? tokens" if self._without_usage and not total.tokens_saved else _counted(total.tokens_saved, "token")
        usd = "? dollars" if total.unpriced and not total.usd_saved else dollars(total.usd_saved)
        print(
            f"\nStopped {total.stopped} of {_counted(total.runs, 'run')}. "
            f"Saved {total.messages_saved} of {_counted(total.messages, 'message')}, {tokens} and {usd}."
        )
        if self._without_usage:
            print(f"The tokens and dollars leave out {_counted(self._without_usage, 'run')} with no recorded usage.")
        if unpriced := total.unpriced - self._without_usage:
            fix = "Pass" if has_genai_prices() else "Install stopwhen's `cost` extra for prices, and pass"
            print(
                f"The dollars leave out {_counted(unpriced, 'run')} without a known price. "
                f"{fix} --model for calls that name no model."
            )
        if total.errors:
            print(f"{_counted(total.errors, 'file')} or run{'s' * (total.errors > 1)} could not be replayed.")


class _Json:
    """Prints the results as one JSON document. Each run is written as it comes, so that only one is in memory."""

    def __init__(self) -> None:
        self._separator = ""
        self._errors: list[dict[str, Any]] = []

    def begin(self, policy: AnyCondition) -> None:
        print(f'{{"policy": {json.dumps(repr(policy))}, "runs": [', end="")

    def add(self, file: str, place: str, result: Replay | str) -> None:
        where = {"file": file, "position": place or None}
        if isinstance(result, str):
            self._errors.append({**where, "error": result})
        else:
            print(f"{self._separator}\n{json.dumps({**where, **result.to_dict()})}", end="")
            self._separator = ","

    def end(self, total: _Total) -> None:
        print(f'\n], "errors": {json.dumps(self._errors)}, "total": {json.dumps(asdict(total))}}}')


def _arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("stopwhen", description="Termination conditions for LLM agents.")
    replay = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "replay",
        help="show where a policy would have stopped past runs",
        description="Show where a policy would have stopped past runs, and what that would have saved.",
        epilog="The exit status is 1 if a file or a run could not be replayed, and 2 for a bad policy or option.",
    )
    replay.add_argument("policy", metavar="POLICY", help="such as 'LoopTermination() | MaxMessageTermination(20)'")
    replay.add_argument("files", metavar="FILE", nargs="+", help="JSON or JSON Lines, or - for standard input")
    replay.add_argument("--json", action="store_true", help="print one JSON document")
    replay.add_argument("--model", help="price the saved calls that name no model as this one")
    replay.add_argument("--plain-team", action="store_true", help="ask only between replies, as plain AutoGen does")
    replay.add_argument(
        "--allow", action="append", default=[], metavar="MODULE:NAME", help="import a condition of your own"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    parser = _arguments()
    options, rest = parser.parse_known_args(arguments)  # files after an option are left over
    if unknown := [word for word in rest if word.startswith("-") and word != "-"]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.files += rest
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if options.allow:
        sys.path.append(os.getcwd())
    try:
        allowed = {name.rpartition(":")[2]: resolve_name(name) for name in options.allow}
        policy = parse_policy(options.policy, allow=allowed)
        pricing = None if options.model is None else Pricing(options.model, None, None)
    except (ValueError, TypeError, ImportError, AttributeError) as error:
        _say(str(error))
        return 2
    try:
        with warnings.catch_warnings():
            _say_each_warning_once()
            return _report(policy, options, pricing)
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130


def _report(policy: AnyCondition, options: argparse.Namespace, pricing: Pricing | None) -> int:
    output, total, reported_at = _Json() if options.json else _Table(), _Total(), time.monotonic()
    output.begin(policy)
    for file in options.files:
        for place, result in _results(policy, file, not options.plain_team, pricing):
            if isinstance(result, str):
                total.errors += 1
                _say(f"{file}: {result}")
            else:
                total.add(result)
            output.add(file, place, result)
            if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
                reported_at = time.monotonic()
                _say(f"{_counted(total.runs, 'run')} so far, now in {file}")
    output.end(total)
    sys.stdout.flush()
    return int(total.errors > 0)


def _results(
    policy: AnyCondition, file: str, mid_turn: bool, pricing: Pricing | None
) -> Iterator[tuple[str, Replay | str]]:
    """Yield the place of each run in a file, with its replay or with the text of what went wrong."""
    try:
        for found in runs_in(sys.stdin.buffer if file == "-" else Path(file)):
            yield found.place, _result(policy, found, mid_turn, pricing)
    except OSError as error:
        yield "", error.strerror or str(error)


def _result(policy: AnyCondition, found: Found, mid_turn: bool, pricing: Pricing | None) -> Replay | str:
    try:
        transcript = transcript_of(found)
    except Exception as error:
        problem = str(error).replace("messages is ", "it is ", 1)
        return problem if found.place in problem else f"{found.place}: {problem}"
    try:
        return replay_one(policy, transcript, mid_turn=mid_turn, pricing=pricing)
    except Exception as error:
        problem = f"the policy raised {type(error).__name__}: {error}"
        return f"{found.place}: {problem}" if found.place else problem


def _say(text: str) -> None:
    print(f"stopwhen: {one_line(text)}", file=sys.stderr, flush=True)


def _say_each_warning_once() -> None:
    said: set[str] = set()

    def show(message: object, *_: object, **__: object) -> None:
        if str(message) not in said and len(said) < 100:
            said.add(str(message))
            _say(f"warning: {message}")

    warnings.showwarning = show
