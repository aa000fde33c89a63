"""`wrap_up`, `nudge` and `notify` as parts of a policy, outside any run."""

import json
import pickle

import pytest

import stopwhen as sw
from stopwhen.testing import replay
from support import first_stop, say


def after(count):
    return sw.MaxMessageTermination(count)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("repeat", "expected"), [(False, [2]), (True, [2, 2, 2])])
async def test_notify_gets_the_record_once_a_run_unless_it_repeats(is_async, repeat, expected):
    heard, two = [], after(2)

    async def hear(stop):
        heard.append(stop)

    policy = two.notify(hear if is_async else heard.append, repeat=repeat) | after(7)
    for _ in range(2):
        assert (await first_stop(policy, *"abcdefgh"))[0] == 6
        assert [stop[two].observed for stop in heard] == expected and two not in policy.last_stop
        heard.clear()
        await policy.reset()


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_callbacks_error_is_logged_and_ends_nothing(is_async, caplog):
    async def fail(stop):
        return 1 / 0

    assert await first_stop(after(1).notify(fail if is_async else lambda stop: 1 / 0), "a", "b") is None
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


async def test_a_limit_that_is_met_from_the_start_notifies_once():
    heard = []
    assert await first_stop(after(0).notify(heard.append, repeat=True), "a", "b") is None
    assert len(heard) == 1


async def test_outside_a_run_a_wrap_up_is_a_plain_stop_and_a_nudge_is_none():
    policy = after(1).nudge("Hurry.") | after(3).wrap_up()
    assert (await first_stop(policy, *"abcd"))[0] == 2
    assert not policy.last_stop.wrapped_up and pickle.loads(pickle.dumps(policy.last_stop)).reason


def test_replay_calls_no_callback():
    heard = []
    assert replay(after(1).notify(heard.append) | after(2), [say()] * 3).index == 1 and not heard


@pytest.mark.parametrize(
    "aside", [after(1).nudge("Hm."), after(1).notify(print), after(1).nudge("a") | after(2).nudge("b")]
)
@pytest.mark.parametrize(
    "use",
    [
        lambda aside: aside & after(2),
        lambda aside: after(2) & aside.only_from("a"),
        lambda aside: after(2) & after(3).then(aside),
        lambda aside: aside.then(after(2)),
        lambda aside: aside.times(2),
        lambda aside: aside.wrap_up(),
        lambda aside: aside.nudge("Again."),
        lambda aside: sw.QuorumTermination(2, [aside, after(2)]),
    ],
)
def test_an_action_that_could_only_block_a_stop_is_refused(aside, use):
    with pytest.raises(ValueError, match=r"never stops a run.*Join it to the rest with `\|`"):
        use(aside)


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: after(1).wrap_up().notify(print), ValueError, "would be lost"),
        (lambda: after(1).nudge(" "), ValueError, "text must not be blank"),
        (lambda: after(1).wrap_up(5), TypeError, "text must be a string, got 5"),
        (lambda: after(1).wrap_up(grace=-1), ValueError, "grace must be 0 or more"),
        (lambda: after(1).notify("me"), TypeError, "callback must be a function of one argument"),
        (lambda: after(1).notify(lambda: None), TypeError, "callback must be a function of one argument"),
        (lambda: after(1).notify(print).dump_component(), NotImplementedError, "a function has no config"),
    ],
)
def test_bad_input(build, error, text):
    with pytest.raises(error, match=text):
        build()


async def test_an_action_beside_a_stop_may_be_under_and():
    assert (await first_stop((after(1).nudge("Hm.") | after(2)) & after(3), *"abcd"))[0] == 2


@pytest.mark.parametrize(
    "text",
    [
        "MaxMessageTermination(1).wrap_up()",
        "(MaxMessageTermination(1) | TimeoutTermination(9)).wrap_up(text='Answer.', grace=5)",
        "LoopTermination().nudge('Try another way.', repeat=True) | MaxMessageTermination(9)",
    ],
)
def test_repr_copies_and_configs(text):
    policy = eval(text, vars(sw))
    loaded = sw.TerminationCondition.load_component(json.loads(policy.dump_component().model_dump_json()))
    assert repr(loaded) == repr(policy.fresh()) == repr(policy) == text


async def test_progress_shows_all_three():
    policy = after(1).nudge("Hm.") | after(4).notify(print) | after(8).wrap_up()
    await first_stop(policy, "a", "b")
    assert "MaxMessageTermination(4).notify(print)" in repr(policy)
    assert str(policy.progress()).splitlines() == [
        "[ ] any of: 0/1",
        "├─ [x] nudge: 1/1",
        "│  └─ [x] MaxMessageTermination(1): 1/1 messages",
        "├─ [ ] notify: 0/1",
        "│  └─ [ ] MaxMessageTermination(4): 2/4 messages",
        "└─ [ ] wrap up",
        "   └─ [ ] MaxMessageTermination(8): 2/8 messages",
    ]
    assert policy.progress().fraction == 0.25


@pytest.mark.parametrize(
    ("policy", "fraction"),
    [
        (after(4) | after(10), 0.75),
        (after(4) & after(10), 0.3),
        (after(2) & (after(4) | after(6)), 0.75),
        (sw.QuorumTermination(2, [after(1), after(6), after(30)]), 0.5),
        (after(2).times(3), 0.5),
        (after(2).then(after(2)), 0.75),
        (after(6).only_from("agent"), 0.5),
    ],
    ids=repr,
)
async def test_a_composites_fraction_is_its_distance_to_firing(policy, fraction):
    await first_stop(policy, *"abc")
    assert policy.progress().fraction == fraction


@pytest.mark.parametrize("met", [sw.BudgetTermination(sw.Budget(1)), sw.TimeoutTermination(0)])
def test_what_a_reset_leaves_met_cannot_repeat(met):
    for build in (lambda: met.notify(print, repeat=True), lambda: (after(1) | met).nudge("Hm.", repeat=True)):
        with pytest.raises(ValueError, match="repeat=True needs a condition that a reset clears"):
            build()


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: after(1) | after(2).wrap_up, r"Call it: \.wrap_up\("),
        (lambda: after(1).wrap_up(grace=-1), "seconds that the last call may take"),
        (lambda: after(1).notify(lambda stop: (yield)), "would never run"),
    ],
)
def test_a_slip_names_its_fix(build, text):
    with pytest.raises((TypeError, ValueError), match=text):
        build()
