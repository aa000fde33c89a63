import asyncio
import copy

import pytest

import stopwhen as sw


def chat(*texts, task="Go."):
    replies = [{"role": "assistant", "name": "ab"[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "user", "content": task}, *replies]


def listening():
    heard = []
    return heard, sw.as_predicate(sw.FunctionalTermination(lambda batch: heard.extend(m.content for m in batch)))


@pytest.mark.parametrize("view", [list, copy.deepcopy, lambda history: history[-2:]], ids=["whole", "copy", "trimmed"])
def test_each_message_is_judged_once(view):
    (heard, should_stop), history = listening(), chat("x", "x", "x", "y")
    for length in (1, 1, 2, 3, 3, 4, 5):
        assert should_stop(view(history[:length])) is False
    assert heard == ["Go.", "x", "x", "x", "y"]


@pytest.mark.parametrize("view", [list, copy.deepcopy])
def test_a_call_reads_only_the_ends_of_a_long_history(view):
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    (heard, should_stop), history = listening(), chat(*map(str, range(500)))
    should_stop(history[:-1])
    should_stop(longer := Counting(view(history)))
    assert len(heard) == 501 and longer.reads < 10


@pytest.mark.parametrize("later", [chat(), chat("x", "z"), chat("x", "y", task="Another.")])
def test_a_history_of_another_chat_resets_it(later):
    should_stop = sw.as_predicate(sw.MaxMessageTermination(4))
    assert not should_stop(chat("x", "y")) and not should_stop(later)
    fires = [should_stop([*later, *chat("p", "q", "r")[1 : count + 1]]) for count in range(1, 5 - len(later))]
    assert fires == [False] * (3 - len(later)) + [True]


async def test_one_message_at_a_time_in_a_running_loop_with_an_async_condition():
    async def is_over(batch):
        await asyncio.sleep(0)
        return batch[-1].source == "b"

    should_stop = sw.as_predicate(sw.FunctionalTermination(is_over))
    for _ in range(2):
        messages = [{**message, "role": "user"} for message in chat("x", "y")]
        assert [should_stop(message) for message in messages] == [False, False, True]
        assert should_stop(messages[-1]) and should_stop.last_stop.source == "FunctionalTermination"
    assert not should_stop(chat()[0]) and should_stop.last_stop is None


def test_a_button_and_a_deadline_need_no_new_message(clock):
    button, history = sw.ExternalTermination(), chat("x")
    pressed, late = sw.as_predicate(button), sw.as_predicate(sw.TimeoutTermination(60))
    assert not (pressed(history) or late(history))
    button.set()
    clock.skip_an_hour()
    assert pressed(history) and late(history) and button in pressed.last_stop


@pytest.mark.parametrize(
    "policy",
    [
        sw.TokenUsageTermination(9),
        sw.MaxMessageTermination(9) | sw.BudgetTermination(sw.Budget(9)),
        sw.IdleTermination(9),
        sw.HandoffTermination("a"),
        sw.MaxMessageTermination(9).wrap_up(),
    ],
    ids=repr,
)
def test_what_the_slot_cannot_serve_is_refused(policy):
    with pytest.raises(ValueError, match="stop_when"):
        sw.as_predicate(policy)


async def test_a_condition_that_gets_anothers_messages_names_as_predicate():
    with pytest.raises(TypeError, match="as_predicate"):
        await sw.MaxMessageTermination(9)(chat("x"))
    with pytest.raises(TypeError, match="as_predicate"):
        sw.MaxMessageTermination(9)(chat()[0])


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_limit_of_zero_stops_at_once_and_is_in_the_record(is_alone):
    limit = sw.MaxMessageTermination(0)
    should_stop = sw.as_predicate(limit if is_alone else limit | sw.LoopTermination())
    assert should_stop(chat()) and limit in should_stop.last_stop
