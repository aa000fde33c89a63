import dataclasses

import anyio
import pytest

import stopwhen as sw
from stopwhen.messages import StopMessage
from support import first_stop, say
from support.custom import STYLES, saw_stop


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("style", STYLES)
def test_alone(style, backend):
    async def main():
        condition = style()
        assert await first_stop(condition, "go", "stop") == (1, "saw stop")
        assert condition.terminated and condition in condition.last_stop
        with pytest.raises(sw.TerminatedException):
            await condition([])
        assert not condition.fresh().terminated and condition.terminated
        condition.reset()
        assert not condition.terminated
        assert await condition.check([say("go")]) is None
        assert await condition.check([say("stop")]) == "saw stop"
        await condition.reset()
        assert not condition.terminated and condition.last_stop.reason == "saw stop"

    anyio.run(main, backend=backend)


@pytest.mark.parametrize("style", STYLES)
async def test_an_and_remembers_it(style):
    custom = style()
    policy = sw.TextMentionTermination("end") & custom
    for _ in range(2):
        assert await first_stop(policy, "stop", "go", "end") == (2, "saw stop, Text 'end' mentioned")
        assert custom in policy.last_stop
        await policy.reset()


def test_a_class_without_a_rule_says_what_to_write():
    class Empty(sw.TerminationCondition):
        def reset(self):
            pass

    for kind in (Empty, sw.TerminationCondition):
        with pytest.raises(TypeError, match=r"def check\(self, messages\).*__call__"):
            kind()


def test_terminated_as_a_method_is_refused():
    with pytest.raises(TypeError, match="@property"):

        class Forgetful(sw.TerminationCondition):
            def terminated(self):
                return False


async def test_a_wrong_return_type_is_named():
    class Boolean(sw.TerminationCondition):
        def check(self, messages):
            return True

    with pytest.raises(TypeError, match=r"Boolean\.check returned True"):
        await Boolean()([])


async def test_an_override_can_veto_the_inherited_rule():
    class ByCall(sw.TextMentionTermination):
        async def __call__(self, messages):
            stop = await super().__call__(messages)
            if stop and "NOT" in messages[-1].content:
                self._terminated = False
                return None
            return stop

    class ByCheck(sw.TextMentionTermination):
        async def check(self, messages):
            reason = await super().check(messages)
            return None if "NOT" in messages[-1].content else reason

    for condition in (ByCall("OK"), ByCheck("OK"), ByCall("OK") | ByCheck("OK")):
        assert await condition([say("NOT OK")]) is None
        assert condition.last_stop is None and not condition.terminated
        assert await condition([say("OK")])
        assert condition.last_stop.firings[0].observed == "OK"


async def test_a_subclass_of_a_composite_is_called_through_its_override():
    class Shouting(sw.OrTerminationCondition):
        async def __call__(self, messages):
            stop = await super().__call__(messages)
            return stop and StopMessage(content=stop.content.upper(), source="Shouting")

    inner = sw.TextMentionTermination("a")
    policy = Shouting(inner, sw.ExternalTermination()) | sw.MaxMessageTermination(9)
    for condition in (policy, policy.fresh()):
        assert await first_stop(condition, "b", "a") == (1, "TEXT 'A' MENTIONED")
        assert inner in condition.last_stop


async def test_a_check_may_use_its_own_terminated_as_the_signal():
    class Button(sw.TerminationCondition):
        def __init__(self):
            self.terminated = False

        async def check(self, messages):
            return "pressed" if self.terminated else None

    button = Button()
    policy = button | sw.MaxMessageTermination(9)
    assert await policy([say()]) is None
    button.terminated = True
    assert await policy.check([say()]) == "pressed"


async def test_a_frozen_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Frozen(sw.TerminationCondition):
        word: str

        def check(self, messages):
            return saw_stop(messages)

    policy = (Frozen("a") & Frozen("a")).fresh()
    assert await policy.check([say("stop")]) == "saw stop, saw stop"


async def test_plain_checks_can_extend_each_other():
    class Parent(sw.TerminationCondition):
        def check(self, messages):
            return saw_stop(messages)

    class Child(Parent):
        def check(self, messages):
            reason = super().check(messages)
            return reason and reason.upper()

    assert await first_stop(Child(), "go", "stop") == (1, "SAW STOP")


async def test_a_reset_that_only_clears_the_count_rearms_a_limit():
    class Own(sw.MaxMessageTermination):
        async def reset(self):
            self._message_count = 0

    limit = Own(1)
    await limit([say()])
    await limit.reset()
    assert await limit([say()])
