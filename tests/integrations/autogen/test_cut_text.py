"""Text that was streamed before a cut stays in the result, and in what each participant remembers."""

import asyncio
import json

import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent, SocietyOfMindAgent
from autogen_agentchat.base import Response, TaskResult
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.models import AssistantMessage, UserMessage
from autogen_ext.models.openai import OpenAIChatCompletionClient
from pydantic import BaseModel

import stopwhen as sw
from stopwhen.messages import ModelClientStreamingChunkEvent, TextMessage
from support.agents import Custom
from support.drivers import on_server
from support.drivers.autogen import INFO
from support.scripted import TEAM_TYPES, Call, Scripted, agent, build_team, unanswered_calls
from support.server import Server, essay

HALF = "The first half "


class Stalls(Scripted):
    """Its first stream hangs after `pieces`."""

    def __init__(self, *pieces):
        super().__init__("done")
        self.pieces = pieces or ("The ", "first ", "half ")

    async def create_stream(self, messages, **options):
        pieces, self.pieces = self.pieces, ()
        for piece in pieces:
            yield piece
        if pieces:
            self.hanging.set()
            await asyncio.Event().wait()
        yield await self.create(messages)


def writer(client, **options):
    return AssistantAgent("writer", client, model_client_stream=True, **options)


def cut_texts(messages):
    return [(m.source, m.content) for m in messages if getattr(m, "metadata", {}).get("stopwhen_cut") == "true"]


async def cut_at(last_piece, team):
    items = []
    with sw.RunHandle() as handle:
        async for item in team.run_stream(task="go"):
            items.append(item)
            if isinstance(item, ModelClientStreamingChunkEvent) and item.content == last_piece:
                handle.stop()
    assert cut_texts(items) == cut_texts(items[-1].messages)
    return items


@pytest.mark.parametrize("kind", TEAM_TYPES)
async def test_it_is_a_message_and_its_agent_remembers_it(kind):
    author = writer(Stalls())
    items = await cut_at("half ", sw.supervise(build_team(kind, [author, agent("other")], sw.MaxMessageTermination(9))))
    assert cut_texts(items) == [("writer", HALF)]
    (message,) = (item for item in items if cut_texts([item]))
    assert type(message) is TextMessage and message.id == items[items.index(message) - 1].full_message_id
    assert (await author.model_context.get_messages())[-1] == AssistantMessage(content=HALF, source="writer")


@pytest.mark.parametrize("inner", [None, "plain", "supervised"])
async def test_the_others_hear_it_once_after_a_save_and_load(inner):
    def build(client):
        member = writer(client)
        if inner:
            member = RoundRobinGroupChat([member, AssistantAgent("near", near)], name="inner", max_turns=2)
            member = sw.supervise(member) if inner == "supervised" else member
        return sw.supervise(RoundRobinGroupChat([member, AssistantAgent("far", far)], max_turns=2))

    near, far, own = Scripted(), Scripted(), Scripted("done")
    team = build(Stalls())
    assert cut_texts(await cut_at("half ", team)) == [("writer", HALF)]
    await (again := build(own)).load_state(json.loads(json.dumps(await team.save_state(), default=str)))
    await again.run()
    for listener in (near, far) if inner else (far,):
        assert listener.requests[0].count(UserMessage(content=HALF, source="writer")) == 1
    assert [message.content for message in own.requests[0][1:]] == ["go", HALF]


@pytest.mark.parametrize("place", ["agent tool", "team tool", "society"])
async def test_a_helpers_text_is_in_the_result_and_its_callers_calls_are_answered(place):
    helper = writer(Stalls())
    inner = RoundRobinGroupChat([helper], max_turns=1)
    tool = AgentTool(helper) if place == "agent tool" else TeamTool(inner, "writer", "Writes.")
    boss = agent("boss", Call("writer", {"task": "write"}), tools=[tool])
    member = SocietyOfMindAgent("mind", inner, Scripted()) if place == "society" else boss
    # A workbench holds the latest chunk back.
    ((source, text),) = cut_texts(await cut_at("first ", sw.supervise(RoundRobinGroupChat([member]))))
    assert source == "writer" and text in ("The first ", HALF)
    assert not unanswered_calls(await boss.model_context.get_messages())
    assert place == "society" or (await helper.model_context.get_messages())[-1].content == text


async def test_blank_text_is_not_kept():
    author = writer(Stalls(" ", "\n"))
    assert not cut_texts(await cut_at("\n", sw.supervise(RoundRobinGroupChat([author]))))
    assert [message.content for message in await author.model_context.get_messages()] == ["go"]


async def test_a_finished_reply_is_not_repeated():
    team = sw.supervise(RoundRobinGroupChat([agent("first", model_client_stream=True), writer(Stalls())]))
    assert cut_texts(await cut_at("half ", team)) == [("writer", HALF)]


class OwnChunks(BaseChatAgent):
    produced_message_types = (TextMessage,)

    async def on_messages(self, messages, cancellation_token):
        raise NotImplementedError

    async def on_messages_stream(self, messages, cancellation_token):
        for piece in ("The key ", "is sk", "-123"):
            yield ModelClientStreamingChunkEvent(source=self.name, content=piece)
        yield Response(chat_message=TextMessage(source=self.name, content="The key is sk-123"))

    async def on_reset(self, cancellation_token):
        pass


class NoSecret(sw.TerminationCondition):
    def __init__(self, heard):
        self.hear = heard.append

    def check_chunk(self, chunk):
        self.hear((chunk.source, chunk.text))
        return "A secret" if "sk-1" in chunk.recent else None


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("is_custom", [False, True])
async def test_a_condition_hears_each_chunk_in_this_process_once_and_before_the_user(is_custom, is_inner):
    member, heard = OwnChunks("writer", "") if is_custom else writer(Stalls("The key ", "is sk", "-123")), []
    member = RoundRobinGroupChat([member], name="inner") if is_inner else member
    team = sw.supervise(RoundRobinGroupChat([member], termination_condition=NoSecret(heard)))
    *items, result = [item async for item in team.run_stream(task="go")]
    assert heard == [("writer", "The key "), ("writer", "is sk"), ("writer", "-123")]
    assert isinstance(result, TaskResult) and result.stop_reason == "A secret"
    assert cut_texts(result.messages) == [("writer", "The key is sk")]
    assert not any("-123" in item.to_text() for item in items)


class Invoice(BaseModel):
    note: str


@pytest.mark.filterwarnings("ignore:Resolved model mismatch")
@pytest.mark.parametrize("how", ["typed", "typed stream", "parses it itself"])
async def test_a_typed_reply_that_a_cap_cuts_short_is_kept_as_text(how):
    async def parse(messages):
        return json.loads((await client.create([UserMessage(content="go", source="user")])).content)

    whole, info = json.dumps({"note": str(essay(5000))}), {**INFO, "structured_output": True}
    with Server.metered(whole) as server:
        client = OpenAIChatCompletionClient(model="gpt-4o", base_url=server.url, api_key="none", model_info=info)
        member = AssistantAgent("writer", client, output_content_type=Invoice, model_client_stream="stream" in how)
        member = member if "typed" in how else Custom("writer", parse)
        policy = sw.TokenUsageTermination(1400, hard=True)
        result = await sw.supervise(RoundRobinGroupChat([member], termination_condition=policy)).run(task="go")
        await client.close()
    ((_, text),) = cut_texts(result.messages)
    assert whole.startswith(text) and "cut short" in result.stop_reason and len(server.requests) == 1


@pytest.mark.parametrize("mode", ["async", "stream"])
async def test_a_cache_does_not_serve_a_reply_that_a_cap_cut_short(mode):
    policy = sw.TokenUsageTermination(1400, hard=True)
    with Server.metered(essay(5000), "Whole") as server:
        async with on_server("autogen", "chat", mode, server, policy, caches=True) as billed:
            await billed.run("Write.")
            assert await billed.cut_texts() == [essay(5000)[: 4 * server.output_tokens]]
            assert billed.team.last_usage.completion_tokens == server.output_tokens
            await billed.forget()
            assert (await billed.run("Write.")).texts[-1] == "Whole"
