import dataclasses

import anyio
import pytest

import stopwhen as sw
from stopwhen import MaxMessageTermination as Max
from stopwhen import TextMentionTermination as Text
from support import first_stop, say
from support.custom import STYLES, AutoGenForm


async def test_then_starts_with_the_next_batch():
    done, ran = Text("DONE"), sw.SourceMatchTermination("executor")
    policy = done.then(ran)
    early, both = say("ran", "executor"), [say("DONE", "coder"), say("ran", "executor")]
    for _ in range(2):
        assert await first_stop(policy, early, both, "more", early) == (3, "Text 'DONE' mentioned, 'executor' answered")
        assert done in policy.last_stop and ran in policy.last_stop
        policy.reset()


@pytest.mark.parametrize("style", STYLES)
async def test_times_on_every_style(style):
    thrice = style().times(3)
    policy = thrice | Max(99)
    for _ in range(2):
        assert await first_stop(policy, "stop", "go", "stop", "go", "stop") == (4, "saw stop (3 times)")
        assert thrice in policy.last_stop
        await policy.reset()


async def test_times_resets_a_whole_subtree_and_waits_for_slow_resets():
    class Slow(AutoGenForm):
        async def reset(self):
            await anyio.sleep(0.001)
            self._terminated = False

    assert (await first_stop((Slow() & Text("b")).times(2), "stop", "b", "b", "go", "stop"))[0] == 4
    assert (await first_stop(Max(2).times(2).times(2), *"abcdefghi"))[0] == 7


async def test_only_from():
    batches = [say(source="critic_2"), say(source="critic"), say(source="b"), say(source="critic")]
    assert (await first_stop(Max(2).only_from("critic"), *batches))[0] == 3
    assert (await first_stop(Max(2).only_from("critic", "b"), *batches))[0] == 2
    assert await first_stop(Max(1).only_from("critic").only_from("b"), *batches) is None
    assert (await first_stop(sw.FunctionalTermination(lambda m: m[-1]).only_from("b"), *batches))[0] == 2


async def test_two_of_three_reviewers():
    approve = sw.KeywordTermination("APPROVE")
    votes = [approve.only_from(name) for name in "abc"]
    quorum = sw.QuorumTermination(2, votes)
    for policy in (quorum, quorum.fresh()):
        stop = await first_stop(policy, say("APPROVE", "c"), say("APPROVE", "c"), say("No", "b"), say("APPROVE", "a"))
        assert stop == (3, "Verdict 'APPROVE' given by 'c', Verdict 'APPROVE' given by 'a'")
        assert [vote in policy.last_stop for vote in votes] == [True, False, True] and approve in policy.last_stop


async def test_one_instance_shown_different_things_keeps_separate_counts():
    two = Max(2)
    assert (await first_stop(two.then(two), *"abcde"))[0] == 3
    two = Max(2)
    assert (await first_stop(two & two.times(3), *"abcdefg"))[0] == 5


async def test_progress_as_data_and_as_a_tree(clock):
    class Words(sw.TerminationCondition):
        def check(self, messages):
            return None

        def progress(self):
            return dataclasses.replace(super().progress(), used=3, limit=12, unit="words")

    limit = Max(10)
    policy = limit | (Text("a") & sw.TimeoutTermination(60)) | sw.TokenUsageTermination(4000, 100).times(2) | Words()
    await policy([say("a", tokens=(50, 5))])
    clock.now += 1.5
    progress = policy.progress()
    first = progress.children[0]
    assert (first.condition, first.used, first.limit, first.fired, first.fraction) == (limit, 1, 10, False, 0.1)
    assert str(progress).splitlines() == [
        "[ ] any of: 0/1",
        "├─ [ ] MaxMessageTermination(10): 1/10 messages",
        "├─ [ ] all of: 1/2",
        "│  ├─ [x] TextMentionTermination('a')",
        "│  └─ [ ] TimeoutTermination(60): 1.5/60 seconds",
        "├─ [ ] times: 0/2",
        "│  └─ [ ] TokenUsageTermination(max_total_token=4000, max_prompt_token=100): 50/100 prompt tokens",
        "└─ [ ] Words(): 3/12 words",
    ]
