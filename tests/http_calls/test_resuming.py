"""`save_state()` and `resume=`."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stopwhen as sw
from stopwhen.messages import StopMessage
from support import AUTOGEN, needs
from support.resuming import POLICIES, STEPS, in_pieces
from support.sdks import EVERY_WAY, REQUIRED, Chat, connected
from support.server import Reply, Server, call

pytestmark = needs("openai")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def server():
    with Server("Fine.") as running:
        yield running


@pytest.fixture
def request_under(server):
    """Makes calls in a block until it is stopped, and gives the handle and its state after a trip through JSON."""
    sdk = Chat(server)

    def run(policy, saved=None, calls=1):
        with contextlib.suppress(sw.Interrupted), sw.stop_when(policy, resume=saved) as handle:
            for _ in range(calls):
                sdk.ask_sync("A secret prompt")
        return handle, json.loads(json.dumps(handle.save_state(), allow_nan=False))

    with sdk.client:
        yield run


policies = st.recursive(
    st.sampled_from(list(POLICIES)),
    lambda inner: (
        st.tuples(st.sampled_from(["|", "&", "then", "quorum"]), inner, inner)
        | st.tuples(st.sampled_from(["times", "only_from"]), inner)
    ),
    max_leaves=4,
)
scripts = st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4).map(lambda steps: (steps * 10)[:10])


@needs("httpx")
@settings(max_examples=120)
@given(policies, scripts, st.sets(st.integers(1, 9), min_size=1), st.booleans())
def test_saving_and_resuming_anywhere_stops_where_an_unbroken_run_does(policy, script, breaks, inside):
    assert in_pieces(policy, script, breaks, inside=inside)[:2] == in_pieces(policy, script, ())[:2]


@needs("httpx")
def test_also_in_a_process_with_another_hash_seed():
    cases = []

    @settings(max_examples=60)
    @given(policies, scripts, st.integers(1, 4))
    def collect(policy, script, at):
        cases.append(
            [policy, script, at, in_pieces(policy, script[:at], ())[2], list(in_pieces(policy, script, ())[:2])]
        )

    collect()
    cases += [
        ["loop", [step] * 10, 2, in_pieces("loop", [step] * 2, ())[2], list(in_pieces("loop", [step] * 10, ())[:2])]
        for step in STEPS
    ]
    program = (
        "import json, sys; from support.resuming import in_pieces;"
        "print(json.dumps([in_pieces(p, s, (), saved=saved)[:2] for p, s, _, saved, _ in json.load(sys.stdin)]))"
    )
    options = {"cwd": ROOT, "env": {**os.environ, "PYTHONHASHSEED": "77"}, "input": json.dumps(cases), "text": True}
    assert json.loads(subprocess.check_output([sys.executable, "-c", program], **options)) == [
        case[4] for case in cases
    ]


@needs("httpx")
def test_version_1_opens():
    for sample in json.loads((ROOT / "tests" / "data" / "states_v1.json").read_text(encoding="utf-8")):
        calls, stopped, _ = in_pieces(sample["policy"], sample["script"], (), saved=sample["state"])
        assert [calls, stopped] == sample["ends"]


@needs(*REQUIRED)
@pytest.mark.parametrize(("name", "mode"), EVERY_WAY)
@pytest.mark.parametrize(("policy", "calls"), [(sw.MaxToolCallTermination(3), 3), (sw.LoopTermination(), 4)], ids=repr)
async def test_a_tool_that_is_approved_between_requests_counts(name, mode, policy, calls):
    saved = None
    with Server(call("search", query="a secret")) as server:
        async with connected(name, mode, server) as sdk:
            history = sdk.opened("A secret prompt")
            with pytest.raises(sw.Interrupted):
                for _ in range(9):
                    with sw.stop_when(policy, resume=saved) as handle:
                        answer = await sdk.ask(history)
                    history += sdk.turn(answer.calls, ["a secret result"])
                    saved = handle.save_state()
                    assert "secret" not in json.dumps(saved)
    assert server.calls == handle.usage.calls == calls


def test_a_limit_that_is_reached_resumes_as_fired_until_it_is_raised(request_under, server):
    def policy(tokens):
        return sw.TokenUsageTermination(tokens) | sw.MaxMessageTermination(99)

    first, saved = request_under(policy(250), calls=9)
    second, saved = request_under(same := policy(250), saved)
    assert server.calls == 3 and same in second.last_stop and second.last_stop.reason == first.last_stop.reason
    assert second.usage == first.usage
    _, saved = request_under(policy(300), saved)
    raised, saved = request_under(policy(500), saved, calls=9)
    assert server.calls == raised.usage.calls == 5 and raised.usage.usd == pytest.approx(
        first.usage.usd and first.usage.usd * 5 / 3
    )
    _, saved = request_under(policy(float("inf")), saved)
    lowered, _ = request_under(policy(100), saved)
    assert server.calls == 6 and "total token count: 600" in lowered.last_stop.reason


def test_a_raised_limit_has_the_totals_of_what_came_after_it_fired(request_under, server):
    def policy(messages):
        return sw.MaxMessageTermination(messages) & sw.TokenUsageTermination(400)

    _, saved = request_under(policy(2), calls=9)
    request_under(policy(6), saved, calls=9)
    assert server.calls == 6


def test_buttons_and_budgets_are_asked_anew(request_under, server):
    import asyncio

    button, budget = sw.ExternalTermination(), sw.Budget(100)
    policy = button | sw.BudgetTermination(budget)
    button.set()
    _, saved = request_under(policy)
    _, saved = request_under(policy, saved, calls=9)
    _, saved = request_under(policy, saved, calls=9)
    assert server.calls == 1
    asyncio.run(budget.clear())
    request_under(policy, saved, calls=9)
    assert server.calls == 2


@pytest.mark.filterwarnings("ignore:The stop_when block saw no model call")
def test_time_between_requests_does_not_count(clock):
    saved, stopped = None, []
    for _ in range(4):
        with sw.stop_when(sw.TimeoutTermination(100), resume=saved) as handle:
            stopped.append(handle.last_stop is not None)
            clock.now += 40
        clock.now += 1000
        saved = handle.save_state()
    assert stopped == [False, False, False, True]


def test_a_resumed_deadline_cuts_when_the_rest_of_its_time_is_up(request_under, server):
    _, saved = request_under(sw.TimeoutTermination(600))
    server.script = [Reply("Slow.", hang_after=0)]
    handle, _ = request_under(sw.TimeoutTermination(saved["nodes"][0]["state"]["seconds"] + 0.1), saved)
    assert "Timeout" in handle.last_stop.reason


def test_it_holds_no_text_of_the_conversation(request_under, server):
    server.script = ["A secret reply, with the code hunter2."]
    policy = (sw.RegexTermination(r"hunt\w+") & sw.MaxMessageTermination(9)) | sw.LoopTermination(5)
    _, saved = request_under(policy, calls=4)
    assert "secret" not in json.dumps(saved) and "hunter2" not in json.dumps(saved)
    assert request_under(policy, saved, calls=9)[0].last_stop.reason.count("said nothing new") == 1


def changed(saved, **fields):
    return {**saved, **fields}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda saved: changed(saved, version=2), "version 2, which is newer"),
        (lambda saved: changed(saved, version="1"), "damaged"),
        (lambda saved: changed(saved, nodes=saved["nodes"][:1]), "damaged"),
        (lambda saved: json.loads(json.dumps(saved).replace('"messages": 1', '"messages": 0')), "damaged"),
        (lambda saved: {key: value for key, value in saved.items() if key != "usage"}, "damaged"),
        (lambda saved: changed(saved, nodes=object()), "damaged"),
        (json.dumps, "damaged.*json.loads"),
        (lambda saved: {}, "damaged"),
        (lambda saved: [saved], "damaged"),
    ],
)
def test_a_state_that_cannot_be_used_says_why_before_the_block(request_under, spoil, cause):
    policy = sw.MaxMessageTermination(5) | sw.TimeoutTermination(600)
    with pytest.raises(ValueError, match=cause):
        sw.stop_when(policy, resume=spoil(request_under(policy)[1]))


def test_a_store_may_reorder_keys_and_respell_numbers(request_under):
    policy = sw.MaxMessageTermination(5) | sw.TimeoutTermination(600)
    text = json.dumps(request_under(policy)[1], sort_keys=True, indent=2).replace("600.0", "600")
    assert request_under(policy, json.loads(text))[0].progress().children[0].used == 2


def test_a_policy_of_another_shape_is_refused(request_under):
    first, second = sw.MaxMessageTermination(5), sw.TimeoutTermination(600)
    _, saved = request_under(first | second)
    for other in (first & second, second | first, first, first | second | sw.LoopTermination()):
        with pytest.raises(ValueError, match=r"another shape: it has Or\(MaxMessageTermination, TimeoutTermination\)"):
            sw.stop_when(other, resume=saved)


class Stateless(sw.TerminationCondition):
    def __init__(self):
        self.words = ["Fine"]

    def check(self, messages):
        return "fine" if any(word in message.to_text() for message in messages for word in self.words) else None


class Counting(sw.TerminationCondition):
    count = 0

    def check(self, messages):
        self.count += len(messages)
        return "three" if self.count >= 3 else None


class Quoting(sw.TerminationCondition):
    latest = ""

    def check(self, messages):
        self.latest = repr(messages)


class Saving(Counting):
    def save_state(self):
        return self.count

    def load_state(self, state):
        self.count = state


class Classic(sw.TerminationCondition):
    def __init__(self):
        self._done, self._word = False, "Fine"

    @property
    def terminated(self):
        return self._done

    async def __call__(self, messages):
        self._done = True
        return StopMessage(content="classic", source="classic")

    async def reset(self):
        self._done = False


class Extended(sw.MaxMessageTermination):
    async def check(self, messages):
        return await super().check(messages)


class Wrapping(sw.OrTerminationCondition):
    async def check(self, messages):
        return await super().check(messages)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Stateless() & sw.MaxMessageTermination(3),
        lambda: Classic() & sw.MaxMessageTermination(3),
        Saving,
        lambda: Extended(3),
        lambda: Wrapping(sw.MaxMessageTermination(3), sw.TextMentionTermination("never")),
    ],
)
def test_custom_conditions_go_on(request_under, server, make):
    saved = None
    for _ in range(5):
        handle, saved = request_under(make(), saved)
    assert server.calls == 3 and handle.last_stop is not None


def test_plain_attributes_are_saved_without_the_pair(request_under, server):
    _, saved = request_under(Counting())
    handle, _ = request_under(Counting(), saved, calls=9)
    unbroken, _ = request_under(Counting(), calls=9)
    assert handle.last_stop.reason == "three" and handle.usage.calls == unbroken.usage.calls


def test_other_state_without_the_pair_is_an_error_and_harms_no_block(request_under, server):
    with pytest.raises(TypeError, match=r"Quoting keeps state .*save_state.*load_state"):
        request_under(Quoting())
    assert server.calls == 1


def test_a_conditions_progress_and_its_tangled_attributes_harm_no_block(request_under):
    class Tangled(Stateless):
        def __init__(self):
            super().__init__()
            self.web = [[] for _ in range(30)]
            for node in self.web:
                node += self.web

        def fresh(self):
            return Tangled()

        def progress(self):
            raise ZeroDivisionError

    assert request_under(Tangled())[0].usage.calls == 1


def test_other_states_that_cannot_be_saved(request_under):
    class NoJson(Saving):
        def save_state(self):
            return {1, 2}

    with pytest.raises(TypeError, match="JSON cannot hold"):
        request_under(NoJson())
    with pytest.raises(RuntimeError, match="before the block"):
        sw.stop_when(Saving()).save_state()
    if AUTOGEN:
        from autogen_agentchat.conditions import MaxMessageTermination

        with pytest.raises(TypeError, match="Import MaxMessageTermination from stopwhen"):
            request_under(MaxMessageTermination(5))
