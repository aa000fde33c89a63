"""What whoever is on call sees of a stop: the log, the trace, JSON, and the handle's list."""

import asyncio
import copy
import dataclasses
import json
import logging
import re
import threading

import pytest

import stopwhen as sw
from stopwhen.base import Progress, Reason
from stopwhen.messages import FunctionCall, RequestUsage, text_of
from stopwhen.testing import replay
from support import first_stop, needs, say
from support.custom import STYLES
from support.drivers import FRAMEWORKS, marks_for, on_server
from support.server import Server, call, until_told


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "stopwhen")
    return lambda: [record for record in caplog.records if record.name == "stopwhen"]


async def run_out(policy, text="Hm."):
    async with sw.Run(policy) as run:
        while await run.may_continue():
            await run.add_response(text, usage=RequestUsage(60, 40))
    return run.last_stop


async def test_a_stop_is_one_line_with_fields(lines):
    await run_out(sw.MaxMessageTermination(2) | sw.TimeoutTermination(99))
    (line,) = lines()
    reason = "Maximum number of messages 2 reached, current message count: 2"
    assert (line.levelname, line.getMessage()) == ("INFO", f"Stopped: {reason}")
    assert {name.removeprefix("stopwhen_"): value for name, value in vars(line).items() if "stopwhen" in name} == {
        "event": "stop",
        "reason": reason,
        "condition": "MaxMessageTermination",
        "limit": 2,
        "observed": 2,
        "wrapped_up": False,
        "input_tokens": 120,
        "output_tokens": 80,
    }


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "ask", [lambda policy: first_stop(policy, *["stop"] * 5), lambda policy: run_out(policy, "stop")]
)
async def test_a_part_that_fires_is_no_stop_and_neither_is_a_replay(lines, style, ask):
    for policy in (style(), style() & sw.MaxMessageTermination(4)):
        before = len(lines())
        assert await ask(policy) and replay(policy, [say("stop")] * 5).stopped
        assert len(lines()) - before == 1 or not isinstance(policy, sw.TerminationCondition)


async def test_a_models_text_cannot_forge_a_line(lines):
    class Echo(sw.TerminationCondition):
        def check(self, messages):
            return messages[0].content

    forged = "a\r\nINFO Stopped: %s\x1b[1A\u2028\x85b" + "c" * 9000
    await run_out(Echo(), forged)
    await run_out(sw.RegexTermination("(?s).+"), forged)
    for line in lines():
        values = [line.getMessage(), *(value for name, value in vars(line).items() if "stopwhen" in name)]
        assert all(str(value).isprintable() and len(str(value)) < 2100 for value in values)
    assert len(lines()) == 2


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_for(name)) for name in FRAMEWORKS])
@pytest.mark.parametrize("in_block", [False, True])
async def test_each_nudge_wrap_up_and_stop_is_one_line_in_every_framework(lines, name, in_block):
    policy = sw.MaxToolCallTermination(1).nudge("Hurry.") | sw.MaxToolCallTermination(2).wrap_up()
    own, handle = (sw.ExternalTermination(), sw.stop_when(policy)) if in_block else (policy, sw.RunHandle())
    with Server.metered(until_told(call("work"))) as server, handle:
        async with on_server(name, "chat", "async", server, own) as agent:
            await agent.run("Work.")
    assert [(line.stopwhen_event, line.stopwhen_wrapped_up) for line in lines()] == [
        ("nudge", False),
        ("wrap_up", False),
        ("stop", True),
    ]
    assert handle.stops == [handle.last_stop] and handle.last_stop.wrapped_up


async def test_a_handle_lists_every_stop_once(lines):
    inner, outer = sw.MaxMessageTermination(1), sw.TokenUsageTermination(300)
    with sw.RunHandle() as handle:
        async with sw.Run(outer):
            await run_out(inner)
            await run_out(sw.ExternalTermination())
        await first_stop(sw.TextMentionTermination("a"), "a")
        async with sw.Run(inner):
            pass
        assert handle.last_stop is None
        handle.stop()
        await asyncio.gather(run_out(inner), run_out(inner))
    sources = ["MaxMessageTermination", "TokenUsageTermination", "TextMentionTermination", "ExternalTermination"]
    assert [stop.source for stop in handle.stops] == [line.stopwhen_condition for line in lines()] == sources


async def test_a_handle_keeps_the_latest_thousand_stops():
    with sw.RunHandle() as handle:
        for number in range(1002):
            await first_stop(sw.TextMentionTermination(str(number)), str(number))
    assert [stop.firings[0].observed for stop in handle.stops] == list(map(str, range(2, 1002)))


@needs("opentelemetry")
@pytest.mark.filterwarnings("ignore:The stop_when block saw no model call")
async def test_the_span_of_the_run_gets_an_event_also_from_a_deadline():
    trace = pytest.importorskip("opentelemetry.sdk.trace")
    with trace.TracerProvider().get_tracer("test").start_as_current_span("request") as span:
        await run_out(sw.TokenUsageTermination(150))
        async with sw.stop_when(sw.TimeoutTermination(0.01)) as handle:
            while handle.last_stop is None:
                await asyncio.sleep(0.01)
        await first_stop(sw.MaxMessageTermination(1), "a")
    assert [event.name for event in span.events] == ["stopwhen.stop"] * 3
    assert {name: value for name, value in span.events[0].attributes.items() if name != "stopwhen.reason"} == {
        "stopwhen.condition": "TokenUsageTermination",
        "stopwhen.limit": 150,
        "stopwhen.observed": 200,
        "stopwhen.wrapped_up": False,
        "stopwhen.input_tokens": 120,
        "stopwhen.output_tokens": 80,
    }


@needs("autogen_agentchat", "autogen_ext")
@pytest.mark.parametrize(("ours_is_left", "logged"), [(False, ["2"]), (True, ["2", "4"])])
async def test_under_autogens_composite_our_part_logs_when_it_fires(lines, ours_is_left, logged):
    from autogen_agentchat.conditions import MaxMessageTermination

    ours, theirs = sw.MaxMessageTermination(2), MaxMessageTermination(4)
    result = await plain_team(ours & theirs if ours_is_left else theirs & ours).run(task="Talk.")
    (line,) = lines()
    assert len(result.messages) == 4 and re.findall(r"count: (\d)", line.stopwhen_reason) == logged


def plain_team(policy):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.teams import RoundRobinGroupChat
    from autogen_ext.models.replay import ReplayChatCompletionClient

    agent = AssistantAgent("a", ReplayChatCompletionClient(["Hm."] * 9))
    return RoundRobinGroupChat([agent], termination_condition=policy)


@needs("autogen_agentchat", "autogen_ext", "opentelemetry")
async def test_in_a_plain_team_the_event_is_on_autogens_span_of_the_same_trace(monkeypatch):
    provider = pytest.importorskip("opentelemetry.sdk.trace").TracerProvider()
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", provider)  # the public setter cannot be undone
    with provider.get_tracer("test").start_as_current_span("request") as request:
        await plain_team(sw.MaxMessageTermination(2)).run(task="Talk.")
    (span,) = (span for span in exporter.get_finished_spans() if span.events)
    assert span.name.startswith("autogen ") and span.context.trace_id == request.context.trace_id
    assert [event.name for event in span.events] == ["stopwhen.stop"]


class Secretive(sw.TerminationCondition):
    def __init__(self):
        self.api_key, self.lock = "sk-secret", threading.Lock()

    def check(self, messages):
        return "Enough"


async def awkward():
    """With a lock, a secret, infinity, a budget's status and an object that is no data."""
    fires = [Secretive(), sw.BudgetTermination(sw.Budget(1, period="day"))]
    fires.append(sw.FunctionalTermination(lambda messages: re.search("H", messages[0].content)))
    policy = sw.AndTerminationCondition(*fires) | sw.TimeoutTermination(float("inf")).wrap_up()
    await policy([say("Hm.", tokens=(1, 1))])
    return policy.last_stop, policy.progress(), sw.Usage(1, 2, 3, 5, None, False)


async def test_to_dict_is_json():
    stop, progress, usage = (json.loads(json.dumps(one.to_dict(), allow_nan=False)) for one in await awkward())
    assert [firing["condition"] for firing in stop["firings"]] == [
        "Secretive",
        "BudgetTermination",
        "FunctionalTermination",
    ]
    assert stop["firings"][1]["details"]["status"]["tokens"] == 2 and "sk-secret" not in f"{stop}{progress}"
    timeout = progress["children"][1]["children"][0]
    assert (timeout["title"], timeout["limit"], timeout["fraction"], usage["total_tokens"]) == ("Time", None, 0, 5)


def test_a_label_quotes_a_built_ins_arguments_and_a_title_does_not():
    data = sw.RegexTermination("internal").progress().to_dict()
    assert (data.pop("label"), data["title"]) == ("RegexTermination('internal')", "Pattern")
    assert "internal" not in str(data)


@needs("fastapi", "httpx")
@pytest.mark.parametrize("is_annotated", [False, True])
async def test_a_fastapi_route_returns_them_as_they_are(is_annotated):
    import fastapi
    import httpx

    app, values = fastapi.FastAPI(), await awkward()
    for index, value in enumerate(values):
        app.get(f"/{index}", response_model=type(value) | None if is_annotated else None)(
            lambda index=str(index): values[int(index)]
        )
    app.get("/all", response_model=dict[str, list] if is_annotated else None)(lambda: {"all": list(values)})
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
        expected = [value.to_dict() for value in values]
        assert [(await client.get(f"/{index}")).json() for index in range(3)] == expected
        assert (await client.get("/all")).json() == {"all": expected}
        assert (await client.get("/openapi.json")).status_code == 200


async def test_records_are_frozen_and_a_progress_can_be_replaced():
    stop, progress, _ = await awkward()
    changed = dataclasses.replace(progress, label="Mine", fired=False)
    assert (changed.condition, changed.label, changed.fraction) == (progress.condition, "Mine", 1)
    assert progress.condition in copy.deepcopy(stop) and copy.deepcopy(stop).reason == stop.reason
    assert copy.deepcopy(progress) == progress and progress.children[1].children[0].limit is None
    assert dataclasses.replace(Progress(Secretive(), "a", False, 1, 4), used=2).fraction == 0.5
    with pytest.raises(ValueError, match="frozen"):
        stop.firings[0].reason = "Other"


SECRET = "sk-live-51Habc"


@dataclasses.dataclass
class Keeps(sw.TerminationCondition):
    seen: list = dataclasses.field(default_factory=list)

    def check(self, messages):
        self.seen += map(text_of, messages)
        return len(self.seen) > 8 and Reason("Enough", observed=self.seen[-1], texts=self.seen, count=9)

    def save_state(self):
        return None

    def load_state(self, state):
        pass


@pytest.mark.parametrize(
    "condition",
    [
        sw.RegexTermination(r"(?P<key>sk-live-\w+)"),
        sw.LoopTermination(),
        sw.ToolErrorTermination(2),
        sw.FunctionalTermination(lambda messages: re.search(r"sk-\S+", text_of(messages[-1]))),
        Keeps(),
    ],
    ids=lambda condition: type(condition).__name__,
)
async def test_only_the_firing_quotes_the_conversation(lines, condition):
    with sw.stop_when(condition) as handle:
        async with sw.Run(sw.MaxMessageTermination(20)) as run:
            while await run.may_continue():
                await run.add_response(tool_calls=[FunctionCall("1", "{}", "pay")])
                await run.add_tool_result("1", f"Error: bad key {SECRET}", is_error=True)
    stop, (line,) = handle.last_stop, lines()
    assert SECRET in f"{stop[condition].observed} {dict(stop[condition].details)}"
    for shown in (vars(line), stop, repr(stop), stop.to_dict(), handle.progress().to_dict(), handle.save_state()):
        assert SECRET not in str(shown)


async def test_to_dict_keeps_figures_and_the_policys_own_words():
    policy = sw.KeywordTermination("APPROVE") & sw.TokenUsageTermination(5)
    await policy([say("APPROVE", "critic", tokens=(3, 3))])
    keyword, tokens = policy.last_stop.to_dict()["firings"]
    assert (keyword["observed"], keyword["details"]) == ("APPROVE", {"source": "critic"})
    assert (tokens["observed"], tokens["details"]) == (6, {"argument": "max_total_token"})


def test_titles():
    config = (sw.MaxMessageTermination(3) | sw.TokenUsageTermination(5)).dump_component().model_dump()
    config["config"]["conditions"][0]["label"] = "Turns left"
    policy = sw.TerminationCondition.load_component(config)
    again = sw.TerminationCondition.load_component(policy.fresh().dump_component())
    for progress in (policy.progress(), again.progress()):
        assert [progress.title, *(child.title for child in progress.children)] == ["Any of", "Turns left", "Tokens"]
        assert "Turns left" not in str(progress)
    assert [one.progress().title for one in (Secretive(), sw.TextMentionTermination("a"))] == [
        "Secretive",
        "Text mention",
    ]
