"""What must hold over a boss and its worker in any framework, with no integration. The server's count is the truth."""

import asyncio
import inspect
import re
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import pytest

import stopwhen as sw
from support import needs
from support.server import Reply, Server, call

TASK, BOSS, WORKER = "Find the news.", "You give out the work.", "You do the searching."
REPORT, ANSWER = "Here is my report.", "All done."


def search(query: str) -> str:
    """Search the web."""
    return f"Finding for {query}."


@dataclass
class Team:
    #: Given the server, a context manager of a function that does the task. Both are plain, or both are async.
    build: Callable
    #: The reply with which the boss hands out the work.
    orders: list
    #: How many workers run at once, and so how many calls may be in flight when a cap is reached.
    width: int = 1
    answer: str = ANSWER
    #: For `LoopTermination`.
    repeats: int = 3


def team(teams, *modules, orders=None, modes=(None,), **traits):
    """Adds a generator function to the table `teams`, once for each mode."""

    def add(function):
        managed = (asynccontextmanager if inspect.isasyncgenfunction(function) else contextmanager)(function)
        for mode in modes:

            def build(server, mode=mode):
                return managed(server) if mode is None else managed(server, mode)

            made = Team(build, orders or [call("worker", task="Look.")], **traits)
            name = function.__name__ if mode is None else f"{function.__name__}-{mode}"
            teams.append(pytest.param(made, id=name, marks=needs(*modules)))
        return function

    return add


def script(team, work):
    """`work(request)` is the worker's reply."""

    def reply(request):
        if WORKER in request:
            return work(request)
        return ANSWER if REPORT in request else Reply(*team.orders)

    return reply


def for_ever(request):
    return call("search", query=f"topic {request.number}")


def twice(request):
    found = len(set(re.findall(rb"Finding for topic \d+", request.raw)))
    return REPORT if found == 2 else call("search", query=f"topic {found}")


@dataclass
class Outcome:
    server: Server
    policy: sw.TerminationCondition | None
    handle: sw.RunHandle | None
    answer: object = None
    error: sw.Interrupted | None = None


def attempt(team, work, policy):
    """In a block, unless `policy` is None."""

    async def in_a_loop():
        async with built as run:
            if policy is None:
                return await run()
            async with outcome.handle:
                return await run()

    def plainly():
        with built as run:
            if policy is None:
                return run()
            with outcome.handle:
                return run()

    # Events come apart, as a provider's do, so a client that stops reading early misses the last ones.
    with Server(script(team, work), drip=0.002) as server:
        outcome, built = Outcome(server, policy, None if policy is None else sw.stop_when(policy)), team.build(server)
        try:
            outcome.answer = asyncio.run(in_a_loop()) if hasattr(built, "__aenter__") else plainly()
        except sw.Interrupted as error:
            outcome.error = error
    return outcome


def assert_interrupted(outcome):
    stop = outcome.handle.last_stop
    assert stop is not None and outcome.policy in stop
    assert outcome.error is not None, f"the framework returned {outcome.answer!r}"
    assert outcome.error.last_stop is stop and str(outcome.error) == stop.reason


def assert_billed(outcome, calls, slack):
    server, usage = outcome.server, outcome.handle.usage
    assert calls <= len(server.requests) <= calls + slack, len(server.requests)
    billed = (server.calls, server.input_tokens, server.output_tokens, False)
    assert (usage.calls, usage.input_tokens, usage.output_tokens, usage.estimated) == billed, (usage, billed)


class Contract:
    """A subclass parametrizes `team`."""

    @pytest.mark.parametrize(
        "cap",
        [
            sw.MaxMessageTermination(5),
            sw.TokenUsageTermination(500),
            sw.MaxToolCallTermination(4, "search", hard=False),
        ],
        ids=["calls", "tokens", "tools"],
    )
    def test_a_cap_holds(self, team, cap):
        outcome = attempt(team, for_ever, cap)
        assert_billed(outcome, 5, slack=team.width - 1)
        assert_interrupted(outcome)
        assert not outcome.error.started

    def test_a_workers_loop_is_stopped(self, team):
        outcome = attempt(team, lambda request: call("search", query="the same"), sw.LoopTermination(team.repeats))
        searches = 1 + team.repeats
        assert_billed(outcome, 1 + searches, slack=searches * (team.width - 1))
        assert_interrupted(outcome)

    def test_a_deadline_cuts_a_workers_hung_call(self, team):
        for seconds in (0.25, 1, 4, 16):  # until this machine gets as far as that call in time
            outcome = attempt(team, lambda request: Reply(REPORT, hang_after=1), sw.TimeoutTermination(seconds))
            if outcome.server.hanging.is_set():
                break
        assert outcome.server.client_left.wait(30)
        assert_interrupted(outcome)
        assert 2 <= len(outcome.server.requests) <= 1 + team.width
        assert outcome.handle.usage.calls >= outcome.server.calls and outcome.handle.usage.estimated

    def test_a_run_that_is_not_stopped_is_as_without_the_block(self, team):
        policy = sw.MaxMessageTermination(50) | sw.LoopTermination() | sw.TimeoutTermination(100)
        bare, watched = attempt(team, twice, None), attempt(team, twice, policy)
        assert watched.answer == bare.answer == team.answer and watched.handle.last_stop is None
        assert_billed(watched, bare.server.calls, slack=0)
