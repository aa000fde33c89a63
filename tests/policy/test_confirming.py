"""`confirmed_by` between replies. tests/integrations/test_confirming.py has it in runs."""

import pytest

import stopwhen as sw
from stopwhen.testing import replay
from support import say


class Judge:
    """Gives its answers in turn, and keeps what it was shown."""

    def __init__(self, *answers):
        self.answers, self.asked = iter(answers), []

    def ask(self, stop, messages):
        self.asked.append((stop.reason, [message.content for message in messages]))
        return next(self.answers)

    async def ask_async(self, stop, messages):
        return self.ask(stop, messages)


@pytest.mark.parametrize("method", ["ask", "ask_async"])
@pytest.mark.parametrize(("yes", "reason"), [(True, "Verdict 'DONE' given by 'a'"), ("Tests pass", "Tests pass")])
async def test_a_no_resets_the_condition_and_a_yes_stops(method, yes, reason):
    judge, claim = Judge(False, yes), sw.KeywordTermination("DONE")
    done = claim.confirmed_by(getattr(judge, method), last=2)
    reasons = [await done.check([say(text, "a")]) for text in ("One", "DONE", "Two", "DONE")]
    assert reasons == [None, None, None, reason] and claim in done.last_stop and done in done.last_stop
    assert [messages for _, messages in judge.asked] == [["One", "DONE"], ["Two", "DONE"]]


async def test_a_judge_at_every_third_message_sees_only_its_own_run():
    judge = Judge(None, "", 1, 1)
    judged = sw.MaxMessageTermination(3).confirmed_by(judge.ask)
    assert [bool(await judged([say(str(number))])) for number in range(9)] == [False] * 8 + [True]
    await judged.reset()
    assert await judged([say("x")] * 3) and judge.asked[-1][1] == ["x"] * 3


async def test_nobody_is_asked_if_the_run_stops_anyway():
    first, second = Judge(True), Judge()
    policy = sw.MaxMessageTermination(1).confirmed_by(second.ask) | sw.TextMentionTermination("over")
    assert await policy.check([say("over")]) == "Text 'over' mentioned"
    policy = sw.MaxMessageTermination(1).confirmed_by(first.ask) | sw.MaxMessageTermination(1).confirmed_by(second.ask)
    assert await policy([say("Hi")]) and not second.asked


async def test_its_error_is_a_conditions_error():
    with pytest.raises(ZeroDivisionError):
        await sw.MaxMessageTermination(1).confirmed_by(lambda stop, messages: 1 / 0)([say("Hi")])


@pytest.mark.parametrize(
    "spent",
    [sw.BudgetTermination(sw.Budget(9)), sw.TimeoutTermination(0), sw.LoopTermination() | sw.MaxMessageTermination(0)],
    ids=repr,
)
def test_a_limit_that_a_reset_leaves_spent_is_refused(spent):
    with pytest.raises(ValueError, match="needs a condition that a reset clears"):
        spent.confirmed_by(Judge().ask)


def test_a_function_of_other_arguments_is_refused():
    with pytest.raises(TypeError, match="Write `lambda stop, messages"):
        sw.LoopTermination().confirmed_by(lambda stop: True)


async def test_it_shows_and_parses():
    ask = Judge(False).ask
    policy = sw.MaxMessageTermination(2).confirmed_by(ask, last=5)
    assert repr(sw.parse_policy(repr(policy), allow=[ask])) == "MaxMessageTermination(2).confirmed_by(ask, last=5)"
    await policy([say("Hi")] * 2)
    assert str(policy.progress()).startswith("[ ] confirmed by ask: 1")


def test_replay_asks_too():
    policy = sw.MaxMessageTermination(2).confirmed_by(Judge(False, "Enough").ask)
    result = replay(policy, [say(str(number)) for number in range(9)])
    assert (result.reason, result.messages_saved) == ("Enough", 5)
