"""The rules for stops, cuts, roles and wrap-ups, as tables. A row gives a run's events, and what follows from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stopwhen import StopRecord
from stopwhen._run._state import Phase, Role, RunState

PLAIN = StopRecord(reason="Plain.", source="test")
WRAPPED = StopRecord(reason="Wrapped.", source="test", instruction="Answer now.")
OUTSIDE = StopRecord(reason="Outside.", source="test")
LAST, OTHER = object(), object()
GRACE = 30

EVENTS = {
    "fire": lambda state: state.fire(PLAIN),
    "spend": lambda state: state.fire(PLAIN, on_spend=True),
    "wrap": lambda state: state.fire(WRAPPED),
    "wrap_spend": lambda state: state.fire(WRAPPED, on_spend=True),
    "outside": lambda state: state.stop(OUTSIDE),
    "send": lambda state: state.take_last_call(LAST),
    "give_back": lambda state: state.give_back(LAST),
    "answer": lambda state: state.settle(is_answered=True),
    "no_answer": lambda state: state.settle(is_answered=False),
    "remark": lambda state: state.add_remark("It was cut short."),
    "deadline": lambda state: state.alarm(None, now=0),
    "deadline_with_grace": lambda state: state.alarm(GRACE, now=0),
    "within_grace": lambda state: state.pass_time(GRACE - 1),
    "after_grace": lambda state: state.pass_time(GRACE),
    "veto": lambda state: state.veto(),
    "cancel": lambda state: state.cut(),
    "error": lambda state: state.fail(KeyError("boom")),
}


def after(events, *, can_wrap_up=True, **options):
    state = RunState(**options)
    state.can_wrap_up = can_wrap_up
    for event in events.split():
        EVENTS[event](state)
    return state


@pytest.mark.parametrize(
    ("events", "phase", "reason", "wrapped_up"),
    [
        ("", "RUNNING", None, None),
        ("deadline veto after_grace no_answer send", "RUNNING", None, None),  # as under an And that has not fired
        ("fire", "STOPPED", "Plain.", False),
        ("fire outside", "STOPPED", "Plain.", False),
        ("outside fire", "STOPPED", "Outside.", False),
        ("fire deadline", "CUT", "Plain.", False),
        ("fire veto", "CUT", "Plain.", False),
        ("fire deadline_with_grace", "CUT", "Plain.", False),
        ("fire error", "CUT", "Plain.", False),
        ("error", "CUT", None, None),
        ("cancel", "CUT", None, None),
        ("cancel wrap", "CUT", "Wrapped.", False),
        ("wrap", "LAST_CALL_DUE", None, None),
        ("wrap veto", "LAST_CALL_DUE", None, None),
        ("wrap no_answer", "STOPPED", "Wrapped.", False),
        ("wrap fire", "STOPPED", "Plain.", False),
        ("wrap outside", "STOPPED", "Outside.", False),
        ("wrap error", "CUT", None, None),
        ("wrap send", "LAST_CALL_SENT", None, None),
        ("wrap send give_back", "LAST_CALL_SENT", None, None),
        ("wrap send answer", "STOPPED", "Wrapped.", True),
        ("wrap send answer no_answer", "STOPPED", "Wrapped.", False),
        ("wrap send no_answer answer", "STOPPED", "Wrapped.", True),
        ("wrap send fire answer", "STOPPED", "Plain.", True),
        ("wrap send remark answer", "STOPPED", "Wrapped. It was cut short.", True),
        ("wrap send fire deadline", "CUT", "Plain.", False),
        ("wrap send cancel", "CUT", "Wrapped.", False),
        ("wrap deadline_with_grace no_answer deadline_with_grace", "STOPPED", "Wrapped.", False),
        ("wrap deadline_with_grace send within_grace", "LAST_CALL_SENT", None, None),
        ("wrap deadline_with_grace send after_grace", "CUT", "Wrapped.", False),
        ("wrap deadline_with_grace send answer within_grace", "STOPPED", "Wrapped.", True),
        ("wrap deadline_with_grace send answer after_grace", "CUT", "Wrapped.", True),
    ],
)
def test_where_a_run_stands(events, phase, reason, wrapped_up):
    state = after(events)
    stop = state.last_stop
    assert (state.phase.name, stop and stop.reason, stop and stop.wrapped_up) == (phase, reason, wrapped_up)


@pytest.mark.parametrize(
    ("events", "sent", "tools_start"),
    [
        ("", "OWN HOOK CHECK NESTED", True),
        ("wrap", "OWN HOOK CHECK NESTED", True),
        ("wrap_spend", "OWN HOOK CHECK", True),
        ("wrap veto", "OWN HOOK CHECK", False),
        ("wrap deadline_with_grace", "OWN HOOK CHECK", False),
        ("wrap send", "HOOK CHECK", False),
        ("wrap send give_back", "OWN HOOK CHECK", False),
        ("wrap send answer", "HOOK CHECK NESTED", False),
        ("wrap_spend send answer", "HOOK CHECK", False),
        ("wrap_spend send no_answer", "CHECK", False),
        ("fire", "HOOK CHECK NESTED", True),
        ("spend", "CHECK", True),
        ("fire deadline", "", False),
        ("fire veto", "", False),
        ("error", "", False),
    ],
)
def test_what_may_start(events, sent, tools_start):
    state = after(events)
    assert [role.name for role in Role if state.may_send(role, OTHER)] == sent.split()
    assert state.may_start_tool is tools_start


@pytest.mark.parametrize(
    ("events", "sent"), [("", "OWN HOOK CHECK NESTED"), ("wrap", "OWN HOOK CHECK"), ("fire", "CHECK")]
)
def test_any_stop_of_a_block_is_as_one_on_spend(events, sent):
    state = after(events, bars_nested_work=True)
    assert [role.name for role in Role if state.may_send(role, OTHER)] == sent.split()


def test_one_call_is_the_last_and_may_be_retried():
    state = after("wrap")
    assert [state.take_last_call(call) for call in (LAST, OTHER, LAST)] == ["Answer now.", None, "Answer now."]
    assert state.may_send(Role.OWN, LAST)
    state.give_back(LAST)
    assert state.take_last_call(OTHER) == "Answer now." and not state.may_send(Role.OWN, LAST)


def test_a_wrap_up_that_nobody_can_carry_out_is_a_plain_stop():
    assert after("wrap", can_wrap_up=False).last_stop == WRAPPED.replace(instruction=None)


@given(st.lists(st.sampled_from(sorted(EVENTS)), max_size=12))
def test_a_run_never_moves_back_and_a_stop_keeps_its_reason(events):
    state, order = after(""), list(Phase)
    for event in events:
        phase, stop = state.phase, state.last_stop
        EVENTS[event](state)
        assert order.index(state.phase) >= order.index(phase)
        assert stop is None or state.last_stop.reason == stop.reason
        assert state.last_stop is None or state.last_stop.instruction is None
