"""Hard caps, watched streams and cut text, with models in this process, typed outputs and approvals."""

import asyncio
import json
from importlib.metadata import version

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen._run._responses import NOT_RUN
from support import NOTHING_MAY_SKIP
from support.server import Server, call, essay

if not NOTHING_MAY_SKIP:
    pytest.importorskip("pydantic_ai")

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    RunContext,
    Tool,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.messages import ModelMessagesTypeAdapter, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

from stopwhen.integrations.pydantic_ai import TerminationCapability
from support.drivers import on_server
from support.drivers.pydantic_ai import MODES, Scripted, parts_of, run_in, texts_of, unanswered

every_mode = pytest.mark.parametrize("mode", MODES)
streamed = pytest.mark.parametrize("mode", ["stream", "events", "handler", "iter_stream"])


class Invoice(BaseModel):
    note: str


def stored(messages):
    return ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(messages))


def cut_texts(messages):
    return [message.text for message in stored(messages) if (message.metadata or {}).get("stopwhen_cut") == "true"]


def streaming(*pieces):
    async def stream(messages, info):
        for piece in pieces:
            if callable(piece):
                await piece()
            else:
                yield piece

    return FunctionModel(stream_function=stream)


def under(policy, model, *capabilities, **options):
    capability = TerminationCapability(policy, stopped_output=lambda stop: stop.reason)
    return Agent(model, name="clerk", capabilities=[*capabilities, capability], **options)


class NoSecret(sw.TerminationCondition):
    def check_chunk(self, chunk):
        return f"A secret in {chunk.kind} of {chunk.source}" if "sk-1" in chunk.recent else None


@streamed
async def test_text_before_a_button_is_kept_and_marked(mode):
    async def press():
        handle.stop()
        await asyncio.Event().wait()

    with sw.RunHandle() as handle:
        _, messages = await run_in(mode, under(sw.MaxMessageTermination(9), streaming("One ", "half ", press)), "go")
    assert cut_texts(messages) == ["One half "]


@streamed
@pytest.mark.parametrize("is_second", [False, True])
async def test_the_chunk_that_a_condition_objects_to_is_not_kept(mode, is_second):
    model, first = streaming("The key ", "is sk", "-123", "."), TerminationCapability(sw.IdleTermination(60))
    output, messages = await run_in(mode, under(NoSecret(), model, *[first] * is_second), "go")
    assert output == "A secret in text of clerk" and cut_texts(messages) == ["The key is sk"]


async def test_nor_is_it_shown():
    async with under(NoSecret(), streaming("The key ", "is sk", "-123")).run_stream("go") as result:
        assert [text async for text in result.stream_text(debounce_by=None)][-1] == "The key is sk"
    assert cut_texts(result.all_messages()) == ["The key is sk"]


@streamed
@pytest.mark.parametrize("kind", ["text", "thinking", "tool_arguments"])
async def test_a_first_chunk_of_any_kind_can_be_cut(mode, kind):
    piece = {
        "text": "sk-1",
        "thinking": {0: DeltaThinkingPart(content="sk-1")},
        "tool_arguments": {0: DeltaToolCall(name="work", json_args='{"key": "sk-1"}')},
    }[kind]
    output, messages = await run_in(mode, under(NoSecret(), streaming(piece, "more")), "go")
    assert output == f"A secret in {kind} of clerk" and len(messages) == 1


@streamed
async def test_a_typed_output_that_repeats_itself_is_cut(mode):
    chant = [{0: DeltaToolCall(json_args="I will look into that now. ")}] * 400
    model = streaming({0: DeltaToolCall(name="final_result", json_args='{"note": "')}, *chant)
    output, messages = await run_in(mode, under(sw.LoopTermination(), model, output_type=Invoice, retries=0), "go")
    assert "kept repeating" in output and not unanswered(messages)


async def test_a_sub_agents_stream_is_watched_by_the_run_around_it():
    async def work() -> str:
        inner = under(sw.MaxMessageTermination(9), streaming("is sk", "-123"))
        return (await run_in("stream", inner, "go"))[0]

    output, messages = await run_in("plain", under(NoSecret(), "test", tools=[work]), "go")
    assert output.startswith("A secret") and not unanswered(messages)
    assert not any("sk-123" in text for text in texts_of(messages))


@pytest.mark.parametrize("mode", ["plain", "stream", "events", "iter_stream"])
@pytest.mark.parametrize("how", ["tool", "text for a tool", "native", "prompted", "validator"])
async def test_an_output_that_a_cap_cuts_short_needs_no_retry(mode, how):
    def reject(text):
        raise ModelRetry("It is not whole.")

    text = json.dumps({"note": str(essay(5000))})
    kind = {"native": NativeOutput(Invoice), "prompted": PromptedOutput(Invoice), "validator": str}.get(how, Invoice)
    with Server.metered(call("final_result", note=text) if how == "tool" else text) as server:
        async with on_server("pydantic_ai", "chat", "async", server, sw.ExternalTermination()) as billed:
            agent = under(sw.TokenUsageTermination(1400, hard=True), billed.agent.model, output_type=kind, retries=0)
            if how == "validator":
                agent.output_validator(reject)
            output, messages = await run_in(mode, agent, "go")
    assert "cut short" in output and len(server.requests) == 1 and not unanswered(messages)
    assert how == "tool" or cut_texts(messages) == [text[: 4 * server.output_tokens]]


def asking_for(*names):
    async def script(messages):
        if parts_of(messages, ToolReturnPart):
            yield TextPart("done")
        else:
            for number, name in enumerate(names):
                yield ToolCallPart(name, {"number": number}, f"call_{number}")

    return Scripted(script)


def tools(ran):
    async def work(number: int) -> str:
        ran.append(number)
        return "worked"

    async def ask_first(ctx: RunContext, number: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return await work(number)

    return [work, Tool(work, name="risky", requires_approval=True), ask_first]


@every_mode
async def test_the_first_calls_within_a_hard_cap_run_and_the_rest_use_no_retry(mode):
    model = asking_for(*["work"] * 5)
    agent = under(sw.MaxToolCallTermination(2, hard=True), model, tools=tools(ran := []), retries=0)
    output, messages = await run_in(mode, agent, "go")
    assert ran == [0, 1] and texts_of(messages)[1:] == ["worked"] * 2 + [NOT_RUN] * 3 and "count: 2" in output


@every_mode
@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize("name", ["risky", "ask_first"])
async def test_a_hard_cap_holds_across_an_approval(mode, limit, name):
    options = {"tools": tools(ran := []), "output_type": [str, DeferredToolRequests]}
    agent = under(sw.MaxToolCallTermination(limit, hard=True), asking_for("work", name, name), **options)
    output, messages = await run_in(mode, agent, "go")
    if isinstance(output, DeferredToolRequests) and output.approvals:
        results = output.build_results(approve_all=True)
        _, messages = await run_in(mode, agent, None, message_history=stored(messages), deferred_tool_results=results)
    assert ran == [0, 1][:limit] and texts_of(messages).count(NOT_RUN) == 3 - limit and not unanswered(messages)


@every_mode
@pytest.mark.parametrize("name", ["risky", "ask_first"])
async def test_an_approval_within_the_run_is_no_idling_and_its_call_counts_once(mode, name, monkeypatch):
    async def approve(ctx, requests):
        clock[0] += 1000
        return requests.build_results(approve_all=True)

    if (mode, name) == ("stream", "risky") and version("pydantic-ai-slim") < "2.82":
        pytest.skip("in this release run_stream calls no handler of deferred calls")
    clock, policy = [0.0], sw.IdleTermination(30) | sw.MaxToolCallTermination(2, hard=True)
    monkeypatch.setattr("stopwhen.conditions._idle.monotonic", lambda: clock[0])
    agent = under(policy, asking_for(name, name, name), HandleDeferredToolCalls(approve), tools=tools(ran := []))
    output, _ = await run_in(mode, agent, "go")
    assert ran == [0, 1] and clock == [1000] and "count: 2" in output
