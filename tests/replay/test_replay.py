import json
from datetime import datetime, timedelta, timezone

import pytest

import stopwhen as sw
from stopwhen.messages import ModelClientStreamingChunkEvent
from stopwhen.testing import replay
from support import AUTOGEN, AUTOGEN_07, say, tool_use
from support.custom import STYLES

RUN = [
    say("task", "user"),
    *tool_use(),
    say("stop", tokens=(5, 5)),
    say("more", tokens=(60, 40)),
    say("end", tokens=(1, 2)),
]
RECORDS = [message.model_dump(mode="json") for message in RUN]
LINES = "\r\n".join(json.dumps(record) for record in RECORDS) + "\r\n\r\n"


@pytest.mark.parametrize(
    "form",
    [RUN, RECORDS, {"messages": RECORDS}, json.dumps(RECORDS), LINES, "\ufeff" + LINES, LINES.encode("utf-16")],
    ids=["objects", "dicts", "result", "json", "lines", "bom", "utf-16"],
)
def test_every_form_gives_the_same_answer(form):
    called = sw.FunctionCallTermination("search")
    result = replay(called | sw.MaxMessageTermination(9), form)
    assert (result.index, result.messages_saved, result.tokens_saved) == (2, 3, 113)
    in_a_plain_team = replay(called, form, mid_turn=False)
    assert (in_a_plain_team.index, in_a_plain_team.messages_saved, in_a_plain_team.tokens_saved) == (3, 2, 103)
    assert result.stopped and result.reason == "Function 'search' was executed." and called in result.stop


def test_a_file(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(RECORDS), encoding="utf-8-sig")
    assert replay(sw.MaxMessageTermination(1), tmp_path / "run.json").index == 0


@pytest.mark.parametrize("style", STYLES)
async def test_the_policy_is_untouched_even_inside_an_event_loop(style):
    limit = sw.MaxMessageTermination(2)
    policy = style() & limit
    await policy([say()])
    assert replay(policy, RUN).index == 3
    assert policy.last_stop is None and limit.progress().used == 1


def test_no_stop_and_a_stop_before_the_start():
    never = replay(sw.TextMentionTermination("#"), [ModelClientStreamingChunkEvent(content="#", source="a"), *RUN])
    assert (never.stopped, never.reason, never.index, never.messages_saved) == (False, None, None, 0)
    assert replay(sw.MaxMessageTermination(0), RUN).messages_saved == len(RUN)


@pytest.mark.skipif(bool(AUTOGEN) and not AUTOGEN_07, reason="AutoGen 0.4.5 has no created_at")
def test_a_timeout_runs_on_the_recorded_clock():
    start = datetime(2025, 1, 1, tzinfo=timezone.utc)
    run = [say(created_at=start + timedelta(seconds=20 * index)) for index in range(9)]
    assert replay(sw.TimeoutTermination(60), run).index == 3


def test_a_timeout_without_times_says_so():
    with pytest.warns(sw.StopwhenWarning, match="created_at"):
        replay(sw.TimeoutTermination(60), [{"type": "TextMessage", "source": "a", "content": ""}])


@pytest.mark.parametrize(
    ("run", "text"),
    [
        ([RECORDS[0], {"type": "TextMessage", "source": "a"}], r"messages\[1\] is not a valid TextMessage: content"),
        ([*RECORDS, {"role": "user"}], r"messages\[6\] has the type None"),
        ([RECORDS[0], "hello"], r"messages\[1\] must be a message"),
        (LINES + "{oops", "line 8, column 2"),
        ("run.json", "pathlib.Path"),
        ({"log": []}, "must be a TaskResult"),
    ],
)
def test_a_malformed_record_is_located(run, text):
    with pytest.raises((ValueError, TypeError), match=text):
        replay(sw.MaxMessageTermination(1), run)
