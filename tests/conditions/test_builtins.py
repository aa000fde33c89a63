import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import stopwhen as sw
from stopwhen.conditions import AndTermination, OrTermination
from stopwhen.messages import HandoffMessage, MultiModalMessage, StopMessage
from support import first_stop, say, tool_use

NAN = float("nan")


@pytest.mark.parametrize(
    ("condition", "quiet", "trigger", "reason"),
    [
        (sw.MaxMessageTermination(2), say(), say(), "Maximum number of messages 2 reached, current message count: 2"),
        (
            sw.MaxMessageTermination(2, include_agent_event=True),
            say(),
            tool_use(),
            "Maximum number of messages 2 reached, current message count: 3",
        ),
        (sw.TextMentionTermination("OK"), say("ok"), say("NOT OK"), "Text 'OK' mentioned"),
        (sw.TextMentionTermination(termination_text="完成"), say(), say("任务完成"), "Text '完成' mentioned"),
        (sw.TextMentionTermination("OK", "ab"), say("OK", "a"), say("OK", "ab"), "Text 'OK' mentioned"),
        (sw.TextMentionTermination("OK"), tool_use(), tool_use(result="OK"), "Text 'OK' mentioned"),
        (sw.TextMentionTermination("OK"), say(), MultiModalMessage(content=["OK"], source="a"), "Text 'OK' mentioned"),
        (
            sw.TokenUsageTermination(max_completion_token=10),
            say(tokens=(50, 5)),
            say(tokens=(50, 5)),
            "Token usage limit reached, total token count: 110, prompt token count: 100, completion token count: 10.",
        ),
        (
            sw.HandoffTermination("user"),
            HandoffMessage(content="", source="a", target="b"),
            HandoffMessage(content="", source="b", target="user"),
            "Handoff to user from b detected.",
        ),
        (sw.SourceMatchTermination("critic_2"), say(source="critic"), say(source="critic_2"), "'critic_2' answered"),
        (sw.StopMessageTermination(), say(), StopMessage(content="", source="a"), "Stop message received"),
        (sw.TextMessageTermination("a"), say(source="b"), say(source="a"), "Text message received from 'a'"),
        (sw.FunctionCallTermination("submit"), tool_use(), tool_use("submit"), "Function 'submit' was executed."),
        (sw.FunctionalTermination(lambda m: len(m) > 1), say(), tool_use(), "Functional termination condition met"),
    ],
    ids=lambda value: repr(value) if isinstance(value, sw.TerminationCondition) else "",
)
async def test_fires_latches_and_resets(condition, quiet, trigger, reason):
    for _ in range(2):
        assert await first_stop(condition, quiet, trigger) == (1, reason)
        assert condition.terminated
        assert condition.last_stop.source == type(condition).__name__
        with pytest.raises(sw.TerminatedException):
            await condition([])
        await condition.reset()
        assert not condition.terminated


async def test_the_clock_starts_at_the_first_check(clock):
    timeout = sw.TimeoutTermination(5)
    for _ in range(2):
        clock.now += 3600
        assert await timeout([]) is None
        clock.now += 4.5
        assert await timeout([]) is None
        clock.now += 0.5
        assert await timeout.check([]) == "Timeout of 5 seconds reached"
        assert timeout.last_stop[timeout].observed == 5
        timeout.reset()


class AsyncCallable:
    async def __call__(self, messages):
        return messages[0].content == "42"


@pytest.mark.parametrize(
    "func",
    [
        lambda messages: re.search(r"\d+", messages[0].content),
        AsyncCallable(),
        partial(AsyncCallable.__call__, None),
        lambda messages: AsyncCallable()(messages),
    ],
)
async def test_any_truthy_result_of_any_callable_fires(func):
    assert (await first_stop(sw.FunctionalTermination(func), "no", "42"))[0] == 1


async def test_the_button_works_from_other_threads():
    button = sw.ExternalTermination()
    start = threading.Barrier(4)

    def press_and_copy(_):
        start.wait()
        for _ in range(200):
            button.set()
            button.fresh()
            button.clear()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(press_and_copy, range(4)))
        assert await button([]) is None
        pool.submit(button.set_termination).result()
    assert await button.check([]) == "External termination requested"


async def test_missing_usage_warns_once_for_the_whole_policy():
    policy = sw.TokenUsageTermination(10) | sw.TokenUsageTermination(max_prompt_token=10)
    with pytest.warns(sw.StopwhenWarning, match="may never fire.*include_usage") as caught:
        assert await first_stop(policy, say(tokens=(0, 0)), say(tokens=(0, 0))) is None
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: sw.MaxMessageTermination(-1), ValueError, "max_messages.*-1"),
        (lambda: sw.MaxMessageTermination("3"), TypeError, "max_messages.*'3'"),
        (lambda: sw.MaxMessageTermination(True), TypeError, "max_messages.*True"),
        (lambda: sw.MaxMessageTermination(3, "no"), TypeError, "include_agent_event.*'no'"),
        (lambda: sw.TokenUsageTermination(), ValueError, "At least one"),
        (lambda: sw.TokenUsageTermination(5, NAN), ValueError, "max_prompt_token.*nan"),
        (lambda: sw.TimeoutTermination(NAN), ValueError, "timeout_seconds.*nan"),
        (lambda: sw.TimeoutTermination(None), TypeError, "timeout_seconds.*None"),
        (lambda: sw.TextMentionTermination(""), ValueError, "text must not be empty"),
        (lambda: sw.TextMentionTermination(), TypeError, "text must be a string"),
        (lambda: sw.TextMentionTermination(["a"]), TypeError, r"text.*\['a'\]"),
        (lambda: sw.TextMentionTermination("a", termination_text="b"), TypeError, "both"),
        (lambda: sw.TextMentionTermination("a", []), ValueError, "sources is empty"),
        (lambda: sw.SourceMatchTermination([]), ValueError, "sources is empty"),
        (lambda: sw.SourceMatchTermination(["a", 3]), TypeError, r"sources\[1\].*3"),
        (lambda: sw.SourceMatchTermination(None), TypeError, "sources.*None"),
        (lambda: sw.HandoffTermination(""), ValueError, "target"),
        (lambda: sw.TextMessageTermination(["a"]), TypeError, "source"),
        (lambda: sw.FunctionCallTermination(print), TypeError, "function_name"),
        (lambda: sw.FunctionalTermination("x"), TypeError, "func must be callable, got 'x'"),
        (lambda: sw.FunctionalTermination(lambda: True), TypeError, "one argument"),
        (lambda: sw.ExternalTermination() | "x", TypeError, r"right side of \|.*TextMentionTermination\('x'\)"),
        (lambda: sw.ExternalTermination() & sw.ExternalTermination, TypeError, "Create an instance"),
        (lambda: sw.ExternalTermination() | None, TypeError, "None"),
        (lambda: sw.KeywordTermination([]), ValueError, "keywords is empty"),
        (lambda: sw.KeywordTermination(" "), ValueError, "white space"),
        (lambda: sw.KeywordTermination("a", ["b"]), TypeError, r"keywords\[1\]"),
        (lambda: sw.RegexTermination("("), ValueError, r"pattern '\(' is not valid"),
        (lambda: sw.RegexTermination(re.compile(b"x")), TypeError, "pattern"),
        (lambda: sw.LoopTermination(1), ValueError, "repeats must be 2 or more"),
        (lambda: sw.CostTermination(-1, prices={"m": (1, 1)}), ValueError, "max_usd.*-1"),
        (lambda: sw.CostTermination(1, prices={"m": 1}), TypeError, r"prices\['m'\].*input, output"),
        (lambda: sw.CostTermination(1, prices={"m": (1, NAN)}), ValueError, r"prices\['m'\]"),
        (lambda: sw.CostTermination(1, models=["m"]), TypeError, "models must be a dict"),
        (lambda: sw.MaxToolCallTermination(0), ValueError, "max_calls"),
        (lambda: sw.ToolErrorTermination(2.5), TypeError, "max_consecutive"),
        (lambda: sw.ExternalTermination().times(0), ValueError, "count.*0"),
        (lambda: sw.ExternalTermination().then("x"), TypeError, r"then\(\)"),
        (lambda: sw.ExternalTermination().only_from([]), ValueError, "sources is empty"),
        (lambda: sw.QuorumTermination(2, [sw.ExternalTermination()]), ValueError, "could never fire"),
        (lambda: sw.QuorumTermination(2, [sw.ExternalTermination()] * 2), ValueError, "two votes"),
        (lambda: OrTermination([]), ValueError, "conditions is empty"),
        (lambda: AndTermination([sw.ExternalTermination(), 3]), TypeError, r"conditions\[1\]"),
        (lambda: sw.AndTerminationCondition(), ValueError, "conditions is empty"),
    ],
)
def test_nonsense_is_refused_at_construction(build, error, text):
    with pytest.raises(error, match=text):
        build()


async def test_odd_values_that_can_be_meant_stay_valid():
    assert sw.MaxMessageTermination(0).terminated
    assert sw.TokenUsageTermination(0).terminated
    assert await sw.TimeoutTermination(0)([])
    assert await first_stop(sw.MaxMessageTermination(float("inf")) | sw.TokenUsageTermination(1e6), "a") is None
    assert await sw.TextMentionTermination("\n", {"a", "b"})([say("x\ny", "b")])
    assert await sw.SourceMatchTermination(name for name in "ab")([say(source="b")])


async def test_private_names_that_code_in_the_wild_uses():
    limit, text = sw.MaxMessageTermination(1), sw.TextMentionTermination("x", ["a"])
    policy = limit | text
    assert (policy._conditions, text._sources, text._termination_text) == ((limit, text), ["a"], "x")
    await policy([say("x", "a")])
    assert text._terminated
    await policy.reset()
    limit._max_messages = 3
    assert (await first_stop(policy, "a", "b", "c"))[0] == 2
    assert repr(limit) == "MaxMessageTermination(3)"
