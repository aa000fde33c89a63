import copy
import functools
import operator
import pickle

import anyio
import pytest

import stopwhen as sw
from stopwhen import MaxMessageTermination as Max
from stopwhen import TextMentionTermination as Text
from stopwhen.conditions import AndTermination, OrTermination
from support import first_stop, say
from support.custom import PlainCheck


async def test_and_remembers_and_gives_reasons_in_firing_order():
    assert await first_stop(Max(10) & Text("APPROVE"), "APPROVE", *["more"] * 12) == (
        9,
        "Text 'APPROVE' mentioned, Maximum number of messages 10 reached, current message count: 10",
    )
    assert await first_stop(Text("a") & Text("b") & Text("c"), "a", "c", "b") == (
        2,
        "Text 'a' mentioned, Text 'c' mentioned, Text 'b' mentioned",
    )


async def test_or_does_not_short_circuit():
    stop = await (Text("a") | Text("b") | Text("c"))([say("c a")])
    assert stop.content == "Text 'a' mentioned, Text 'c' mentioned"
    assert stop.source == "TextMentionTermination, TextMentionTermination"


async def test_list_spelling():
    assert await OrTermination([Text("a"), Text("b"), Text("c")]).check([say("b")]) == "Text 'b' mentioned"
    assert (await first_stop(AndTermination(conditions=[Text("a"), Text("b")]), "b", "x", "a"))[0] == 2


@pytest.mark.parametrize("policy", [Text("a") | Text("b"), Text("a") & Text("b")], ids=repr)
async def test_a_fired_composite_raises_an_error_that_is_also_a_runtime_error(policy):
    await policy([say("a b")])
    with pytest.raises(RuntimeError) as caught:
        await policy([])
    assert isinstance(caught.value, sw.TerminatedException)


async def test_an_instance_in_two_branches_counts_once():
    shared = Max(4)
    policy = (shared & Text("x")) | (shared & Text("y"))
    for condition in (policy, policy.fresh()):
        assert (await first_stop(condition, *["y"] * 6))[0] == 3


@pytest.mark.slow_rows
@pytest.mark.parametrize("join", [[operator.or_], [operator.and_], [operator.or_, operator.and_]])
async def test_thousands_of_operators(join):
    policy = Text("<0>")
    for index in range(1, 3000):
        policy = join[index % len(join)](policy, Text(f"<{index}>"))
    everything = " ".join(f"<{index}>" for index in range(3000))
    twin = policy.fresh()
    assert (await first_stop(twin, "quiet", everything))[0] == 1
    assert policy in twin.last_stop
    await twin.reset()
    assert not twin.terminated
    assert repr(policy).count("TextMentionTermination") == 3000


async def test_last_stop_tells_success_from_a_safety_net():
    approved, limit = Text("APPROVE") | Text("LGTM"), Max(2)
    policy = approved | limit
    assert policy.last_stop is None
    await first_stop(policy, "a", "b")
    await policy.reset()
    record = policy.last_stop
    assert limit in record and approved not in record and Max(2) not in record
    assert (record[limit].limit, record[limit].observed) == (2, 2)
    assert str(record) == record.firings[0].reason
    await first_stop(policy, "LGTM")
    assert approved in policy.last_stop and limit not in policy.last_stop
    assert limit in record, "an earlier record does not change"
    with pytest.raises(ValueError, match="frozen"):
        record.reason = "other"
    with pytest.raises(TypeError):
        record[limit].details["key"] = 1
    with pytest.raises(KeyError, match="did not fire"):
        policy.last_stop[limit]


async def test_a_branch_that_did_not_finish_is_no_cause():
    approved, tested = Text("APPROVE"), Text("TESTED")
    both = approved & tested
    policy = both | Max(2)
    await first_stop(policy, "APPROVE", "more")
    assert approved not in policy.last_stop and both not in policy.last_stop
    await policy.reset()
    await first_stop(policy, "APPROVE TESTED")
    assert both in policy.last_stop and both.terminated and approved in both.last_stop
    await policy.reset()
    assert not both.terminated


@pytest.mark.parametrize(
    "expression",
    [
        "(MaxMessageTermination(3) | TextMentionTermination('a', sources=['b'])) & ExternalTermination()",
        "TimeoutTermination(0.5) | (HandoffTermination('user') & TokenUsageTermination(max_prompt_token=9))",
        "MaxMessageTermination(3, include_agent_event=True) | FunctionalTermination(len) | PlainCheck()",
    ],
)
def test_repr_is_the_expression(expression):
    assert repr(eval(expression, {**vars(sw), "PlainCheck": PlainCheck})) == expression


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda policy: pickle.loads(pickle.dumps(policy))])
async def test_deepcopy_and_pickle_keep_the_state(clone):
    policy = (Text("a") & Max(3)) | sw.ExternalTermination() | PlainCheck()
    policy.fresh()
    await policy([say("a")])
    assert (await first_stop(clone(policy), "b", "c"))[0] == 1
    assert (await first_stop(policy, "b", "c"))[0] == 1


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_children_that_wait_run_concurrently(backend):
    async def main():
        first, second = anyio.Event(), anyio.Event()

        async def meet(mine, theirs, messages):
            mine.set()
            await theirs.wait()
            return True

        left = sw.FunctionalTermination(functools.partial(meet, first, second))
        right = sw.FunctionalTermination(functools.partial(meet, second, first))
        policy = left & Max(1) & right
        with anyio.fail_after(30):
            assert await policy([say()])
        await policy.reset()
        assert not policy.terminated

    anyio.run(main, backend=backend)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_childs_error_arrives_as_itself_and_loses_no_firing(backend):
    async def fail(messages):
        if messages[0].content == "a":
            raise KeyError("mine")

    async def hang(messages):
        if messages[0].content == "a":
            await anyio.sleep_forever()

    async def main():
        policy = Text("a") & (sw.FunctionalTermination(hang) | sw.FunctionalTermination(fail) | Text("b"))
        with pytest.raises(KeyError, match="mine"):
            await policy([say("a")])
        assert await policy.check([say("b")]) == "Text 'a' mentioned, Text 'b' mentioned"

    anyio.run(main, backend=backend)
