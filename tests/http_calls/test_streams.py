"""Conditions that watch a stream, over plain SDK code."""

import asyncio
import contextlib
import json
import time

import pytest

import stopwhen as sw
from support import eventually, needs, needs_autogen_07, say
from support.sdks import EVERY_WAY, REQUIRED, connected
from support.server import Pieces, Reply, Server, call, essay, think

pytestmark = needs(*REQUIRED)
STREAMS = [way for way in EVERY_WAY if way[1].endswith("stream")]
CHANT = Pieces(["Well. ", *["I will ", "look into ", "that now. "] * 400])


class Recorder(sw.TerminationCondition):
    def __init__(self, forbidden=None):
        self.forbidden, self.heard = forbidden, []
        self.note = self.heard.append

    def fresh(self):
        return self

    def check_chunk(self, chunk):
        self.note(chunk)
        return "Forbidden" if self.forbidden and self.forbidden in chunk.recent else None

    def said(self, kind):
        return "".join(chunk.text for chunk in self.heard if chunk.kind == kind)


@contextlib.asynccontextmanager
async def watched(policy, *script, name="chat", mode="async stream", **options):
    with Server(*script, **options) as server:
        async with connected(name, mode, server) as sdk, sw.stop_when(policy) as sdk.handle:
            sdk.server = server
            yield sdk


@pytest.mark.parametrize(("name", "mode"), STREAMS)
async def test_a_custom_condition_gets_each_kind_of_text_once(name, mode):
    async with watched(
        recorder := Recorder(), Reply(think("Hm, so."), "Look.", call("search", query="rain")), name=name, mode=mode
    ) as sdk:
        await sdk.ask("Hello")
    assert (recorder.said("text"), json.loads(recorder.said("tool_arguments"))) == ("Look.", {"query": "rain"})
    assert recorder.said("thinking") == ("" if name == "chat" else "Hm, so.")
    assert [chunk.recent for chunk in recorder.heard if chunk.kind == "text"] == ["Lo", "Look."]


async def test_a_reply_that_is_not_streamed_is_one_chunk_and_reaches_nobody_if_that_fires():
    async with watched(recorder := Recorder("key"), Reply("Look.", call("search")), "The key.", mode="async") as sdk:
        await sdk.ask("Hello")
        with pytest.raises(sw.Interrupted, match="Forbidden"):
            await sdk.ask("Hello")
    assert [chunk.text for chunk in recorder.heard] == ["Look.", "{}", "The key."]
    assert sdk.handle.usage.calls == 2 and not sdk.handle.usage.estimated


async def test_a_mid_turn_condition_gets_no_chunks():
    class MidTurn(sw.TerminationCondition):
        mid_turn = True

        def check(self, messages):
            return "A chunk" if any("Chunk" in type(message).__name__ for message in messages) else None

    async with watched(MidTurn(), "Look.") as sdk:
        await sdk.ask("Hello")
    assert sdk.handle.last_stop is None


@pytest.mark.parametrize(("name", "mode"), STREAMS)
@pytest.mark.parametrize("kind", ["text", "thinking", "tool arguments"])
async def test_a_reply_that_keeps_repeating_is_cut_charged_and_hung_up_on(name, mode, kind):
    if (name, kind) in (("chat", "thinking"), ("gemini", "tool arguments")):  # the script's API does not stream those
        kind = "text"
    block = {"text": CHANT, "thinking": think(CHANT), "tool arguments": {**call("search"), "arguments": CHANT}}[kind]
    seen = []
    async with watched(sw.LoopTermination(), Reply(block, hang_after=1000), name=name, mode=mode) as sdk:
        with pytest.raises(sw.Interrupted, match=f"Loop detected, the {kind} of 'assistant' kept repeating"):
            await sdk.ask("Hello", lambda chunks: seen.append(1))
        await eventually(sdk.server.client_left.is_set)
    assert len(seen) < 300 and sdk.handle.usage.estimated and sdk.handle.usage.output_tokens > 20


@pytest.mark.filterwarnings("ignore:.* never fires for .* in this stop_when block")
async def test_the_trees_meaning_holds_for_a_stream():
    for policy in (sw.LoopTermination() & sw.MaxMessageTermination(9), sw.LoopTermination().only_from("critic")):
        async with watched(policy, CHANT) as sdk:
            assert (await sdk.ask("Hello")).text == CHANT


async def test_parallel_streams_do_not_mix():
    async with watched(
        Recorder("ab"), lambda request: Pieces("a" * 50 if "A" in request else "b" * 50), drip=0.001
    ) as sdk:
        await asyncio.gather(sdk.ask("A"), sdk.ask("B"))
    assert sdk.handle.last_stop is None


async def test_an_error_in_check_chunk_cuts_the_stream_and_is_raised_by_the_block():
    class Faulty(sw.TerminationCondition):
        def check_chunk(self, chunk):
            return True

    with pytest.raises(TypeError, match="check_chunk returned True"):
        async with watched(Faulty(), "Look.") as sdk:
            await sdk.ask("Hello")


def test_check_chunk_must_be_plain():
    with pytest.raises(TypeError, match="Use a plain def"):

        class Slow(sw.TerminationCondition):
            async def check_chunk(self, chunk): ...


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("stopwhen.conditions._idle.monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(("name", "mode"), STREAMS)
async def test_a_slow_stream_is_not_idle_and_a_stalled_one_is(name, mode, clock):
    class Slow(sw.TerminationCondition):
        def check_chunk(self, chunk):
            clock[0] += 20

    idle = sw.IdleTermination(30)
    async with watched(Slow() | idle, essay(500), Reply(essay(500), hang_after=5), name=name, mode=mode) as sdk:
        assert (await sdk.ask("Hello")).text == essay(500) and clock[0] > 300
        heard = clock[0]
        asking = asyncio.ensure_future(sdk.ask("Hello"))
        await eventually(lambda: clock[0] > heard and sdk.server.hanging.is_set())
        while not asking.done():
            clock[0] += 30
            idle.check_again()
            await asyncio.wait([asking], timeout=0.05)
        with pytest.raises(sw.Interrupted, match="Nothing happened for 30 seconds"):
            await asking


@pytest.mark.parametrize("mode", ["sync", "async"])
async def test_its_own_alarm_cuts_a_call_that_hangs(mode):
    async with watched(sw.IdleTermination(0.05), Reply("Never", hang_after=0), mode=mode) as sdk:
        with pytest.raises(sw.Interrupted, match="Nothing happened"):
            await sdk.ask("Hello")


async def test_a_wait_for_a_person_is_no_idling(clock):
    async with watched(sw.IdleTermination(30), "Fine") as sdk:
        with sdk.handle.waiting_for_person():
            clock[0] += 3600
            assert sdk.handle.progress().used == 0
        await sdk.ask("Hello")
        clock[0] += 30
        with pytest.raises(sw.Interrupted):
            await sdk.ask("Hello")


async def test_its_clock_starts_with_its_turn_in_a_then(clock):
    async with watched(sw.MaxMessageTermination(2).then(sw.IdleTermination(30)), "Fine") as sdk:
        for _ in range(4):
            clock[0] += 60 if sdk.server.calls < 2 else 20
            await sdk.ask("Hello")
    assert sdk.handle.last_stop is None


async def test_asked_directly_it_measures_the_gaps_between_messages(clock):
    idle = sw.IdleTermination(30)
    for clock[0], reason in ((0, None), (29, None), (58, None), (88, "Nothing happened for 30 seconds")):
        assert await idle.check([say()]) == reason


@pytest.mark.parametrize(
    "policy",
    [
        sw.IdleTermination(30),
        sw.TokenUsageTermination(5, hard=True),
        sw.CostTermination(1, prices={"m": [1, 2]}, hard=True),
        sw.MaxToolCallTermination(3, "pay", hard=True),
    ],
    ids=repr,
)
def test_configs_and_copies(policy):
    loaded = sw.TerminationCondition.load_component(json.loads(policy.dump_component().model_dump_json()))
    assert repr(loaded) == repr(policy.fresh()) == repr(policy)


def test_bad_arguments():
    with pytest.raises(TypeError, match="hard must be a bool, got 'yes'"):
        sw.TokenUsageTermination(5, hard="yes")
    with pytest.raises(ValueError, match="seconds must be 0 or more"):
        sw.IdleTermination(-1)


@pytest.mark.parametrize("mode", ["sync stream", "async stream"])
async def test_conditions_keep_pace_with_a_reader_that_is_slower_than_the_network(mode, clock):
    def read_slowly(chunks):
        time.sleep(0.05 * (len(chunks) == 1))  # so that the rest comes in one burst
        clock[0] += 10
        seen[:] = [chunk.choices[0].delta.content for chunk in chunks]

    seen, words = [], [f"{number} " for number in range(20)]
    async with watched(sw.IdleTermination(30) | Recorder("15"), Pieces(words), mode=mode) as sdk:
        with pytest.raises(sw.Interrupted, match="Forbidden"):
            await sdk.ask("Hello", read_slowly)
    assert seen == ["", *words[:15]]


async def test_a_numbered_list_of_one_short_item_is_a_loop():
    async with watched(sw.LoopTermination(), Pieces([f"{n}. Coffee Haven\n" for n in range(1, 600)])) as sdk:
        with pytest.raises(sw.Interrupted, match="kept repeating itself") as stopped:
            await sdk.ask("Hello")
    assert "Coffee Haven" in stopped.value.last_stop.firings[0].details["repeated"][0]


@needs_autogen_07
async def test_in_a_plain_team_each_reply_is_one_chunk():
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.teams import RoundRobinGroupChat
    from autogen_ext.models.replay import ReplayChatCompletionClient

    agent = AssistantAgent("a", ReplayChatCompletionClient(["Hi."]))
    result = await RoundRobinGroupChat([agent], termination_condition=(recorder := Recorder("Hi"))).run(task="Hi?")
    assert (result.stop_reason, recorder.said("text")) == ("Forbidden", "Hi.")
