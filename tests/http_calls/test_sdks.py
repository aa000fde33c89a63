"""`stop_when` over each provider's real SDK. The server's count is the truth."""

import asyncio

import pytest

import stopwhen as sw
from stopwhen.messages import ModelUsageEvent, ThoughtEvent
from support import eventually, needs
from support.sdks import EVERY_WAY, REQUIRED, SDKS, connected
from support.server import Reply, Server, call, think

pytestmark = needs(*REQUIRED)
every_way = pytest.mark.parametrize(("name", "mode"), EVERY_WAY)
every_stream = pytest.mark.parametrize(("name", "mode"), [way for way in EVERY_WAY if "stream" in way[1]])
NO_LIMIT = sw.MaxMessageTermination(1000)


def searches(request):
    return call("search", query=f"topic {request.number}")


def recorder(*, mid_turn):
    batches = []

    class Recorder(sw.TerminationCondition):
        def check(self, messages):
            batches.extend([list(messages)] if messages else [])

    Recorder.mid_turn = mid_turn
    return Recorder(), batches


def kinds(batches):
    return [[type(message).__name__ for message in batch] for batch in batches]


@every_way
@pytest.mark.parametrize(
    "policy", [sw.TokenUsageTermination(300), sw.MaxMessageTermination(3), sw.MaxToolCallTermination(3)], ids=repr
)
async def test_a_cap_holds_and_the_refusal_is_not_retried(name, mode, policy):
    with Server(searches) as server:
        async with connected(name, mode, server) as sdk:
            with pytest.raises(sw.Interrupted) as caught, sw.stop_when(policy) as handle:
                await sdk.work("Search.")
    assert len(server.requests) == 3
    assert caught.value.last_stop is handle.last_stop and policy in handle.last_stop and not caught.value.started
    assert caught.value.__cause__ is None and str(caught.value) == handle.last_stop.reason
    assert handle.usage == sw.Usage(3, 180, 120, 300, handle.usage.usd, False) and handle.progress().fired


@every_way
async def test_conditions_get_each_thing_once(name, mode):
    (turns, batches), (events, seen) = recorder(mid_turn=False), recorder(mid_turn=True)
    first = Reply(think("Hm."), "Let me look. 查", call("search", query="a"), call("search", query="b"))
    with Server(first, "Found. DONE") as server:
        async with connected(name, mode, server) as sdk, sw.stop_when(turns | events) as handle:
            answer = await sdk.work("Search.", lambda arguments: f"about {arguments['query']}")
    assert answer.text == "Found. DONE" and handle.last_stop is None
    thoughts = [message.content for batch in batches for message in batch if isinstance(message, ThoughtEvent)]
    assert thoughts == ([] if name == "chat" else ["Hm."])
    (*_, request, execution, remark), (reply,) = batches
    assert [(c.name, c.arguments) for c in request.content] == [("search", f'{{"query": "{q}"}}') for q in "ab"]
    assert [(r.call_id, r.content) for r in execution.content] == [
        (c.id, f"about {q}") for c, q in zip(request.content, "ab", strict=True)
    ]
    assert (remark.content, reply.content) == ("Let me look. 查", "Found. DONE")
    for message in (request, reply):
        assert (message.models_usage.prompt_tokens, message.metadata["model"]) == (60, SDKS[name].model)
    flat = [message for batch in seen for message in batch]
    assert [m.id for m in flat if type(m) is not ModelUsageEvent] == [m.id for batch in batches for m in batch]
    assert [type(message) for message in flat if message.models_usage] == [ModelUsageEvent] * 2


@every_way
@pytest.mark.parametrize("gzip", [False, True])
async def test_the_caller_gets_what_it_would_have_without_the_block(name, mode, gzip):
    if gzip and name == "bedrock":
        return pytest.skip("botocore does not decompress")
    answers = []
    for watched in (False, True):
        with Server(Reply(think(), "Some text.", call("search")), gzip=gzip) as server:
            async with connected(name, mode, server) as sdk:
                if watched:
                    async with sw.stop_when(NO_LIMIT) as handle:
                        answers.append(await sdk.ask("Hi"))
                else:
                    answers.append(await sdk.ask("Hi"))
        answers[-1] = [
            item if type(item) is dict else item.model_dump(exclude_unset=True) for item in answers[-1].received
        ]
        answers.append(server.served[0].raw)
    assert answers[2] == answers[0] and (handle.usage.total_tokens, handle.usage.estimated) == (100, False)
    assert (answers[3] == answers[1]) != (name == "chat" and "stream" in mode)


@every_way
async def test_a_loop_is_stopped_and_a_verdict_ends_the_block_normally(name, mode):
    with Server(lambda request: "APPROVE" if "Judge" in request else call("search")) as server:
        async with connected(name, mode, server) as sdk:
            with pytest.raises(sw.Interrupted, match="Loop detected"), sw.stop_when(sw.LoopTermination()):
                await sdk.work("Search.")
            with sw.stop_when(sw.KeywordTermination("APPROVE")) as handle:
                assert (await sdk.ask("Judge.")).text == "APPROVE"
    assert server.calls == 4 + 1 and "APPROVE" in handle.last_stop.reason


@every_way
@pytest.mark.parametrize("hang_after", [0, 1])
@pytest.mark.parametrize("by", ["deadline", "button", "handle"])
async def test_a_call_in_flight_is_cut_and_the_client_works_afterwards(name, mode, hang_after, by, held_clock):
    button = sw.ExternalTermination()
    with Server("Warm.", Reply("A long answer.", hang_after=hang_after), "Fine.") as server:
        async with connected(name, mode, server) as sdk:
            await sdk.ask("So that the next call reuses a connection.")
            policy = sw.TimeoutTermination(0.01) if by == "deadline" else button
            with pytest.raises(sw.Interrupted) as caught:
                async with sw.stop_when(policy) as handle:
                    asked = asyncio.ensure_future(sdk.ask("Hi"))
                    await eventually(lambda: server.hanging.is_set() or asked.done())
                    {"deadline": held_clock.skip_an_hour, "button": button.set, "handle": handle.stop}[by]()
                    await asked
            await eventually(server.client_left.is_set)
            assert (await sdk.ask("Again.")).text == "Fine."
    assert server.calls == 3 and caught.value.started and caught.value.last_stop is handle.last_stop
    assert handle.usage.calls == 1 and handle.usage.estimated and handle.usage.input_tokens > 0


@every_stream
async def test_a_dripping_stream_is_cut_while_its_reader_does_something_else(name, mode):
    def press_and_wait(chunks):
        handle.stop()
        left.append(server.client_left.wait(10) if mode.startswith("sync") else None)

    left = []
    with Server(Reply(*["word "] * 2000), drip=0.002) as server:
        async with connected(name, mode, server) as sdk:
            with pytest.raises(sw.Interrupted), sw.stop_when(NO_LIMIT) as handle:
                if sdk.is_async:
                    stream = await sdk.send(sdk.opened("Hi"))
                    await anext(stream)
                    handle.stop()
                    await eventually(server.client_left.is_set)
                    left = [True, *[chunk async for chunk in stream]]
                await sdk.ask("Hi", press_and_wait)
    assert server.calls == 1 and left in ([], [True] * len(left))


@every_stream
async def test_a_stream_that_is_closed_early_is_estimated_and_counts_as_a_call(name, mode):
    with Server(Reply(*["word "] * 50), drip=0.001) as server:
        async with connected(name, mode, server) as sdk:
            with pytest.raises(sw.Interrupted), sw.stop_when(sw.MaxMessageTermination(2)) as handle:
                for _ in range(5):
                    await sdk.ask("Hi", lambda chunks: len(chunks) == 8)
    assert server.calls == handle.usage.calls == 2 and handle.usage.estimated and handle.usage.output_tokens > 0


@every_way
async def test_a_request_that_the_provider_refuses_costs_nothing(name, mode):
    with Server(401) as server:
        async with connected(name, mode, server) as sdk:
            with pytest.raises(Exception, match="Refused") as caught, sw.stop_when(NO_LIMIT) as handle:
                await sdk.ask("Hi")
    assert not isinstance(caught.value, sw.Interrupted) and handle.usage.calls == 0 and len(server.requests) == 1


@every_way
async def test_parallel_agents_do_not_mix_their_turns(name, mode):
    """They all begin alike, and the server gives each call the same id."""

    def script(request):
        request.number, steps = 0, request.raw.count(b"result of")
        return call("search", query=f"step {steps}") if steps < 3 else "All done."

    turns, batches = recorder(mid_turn=False)
    together = asyncio.Barrier(5) if hasattr(asyncio, "Barrier") else pytest.skip("needs Python 3.11")

    async def tool(arguments):
        await together.wait()
        return f"result of {arguments['query']}"

    with Server(script) as server:
        async with connected(name, mode, server) as sdk, sw.stop_when(sw.LoopTermination() | turns) as handle:
            await asyncio.gather(*(sdk.work("Search.", tool) for _ in range(5)))
    assert handle.last_stop is None and handle.usage.total_tokens == server.tokens == 2000
    with_tools = [batch for batch in batches if len(batch) == 3]
    assert len(with_tools) == 15 and len(batches) == 20
    for request, execution, _ in with_tools:
        assert execution.content[0].content.removeprefix("result of ") in request.content[0].arguments


@pytest.mark.parametrize("name", SDKS)
def test_a_blocked_call_in_the_main_thread_is_cut(name, held_clock):
    with Server(Reply("Slow.", hang_after=0)) as server:
        sdk, server.think = SDKS[name](server), held_clock.skip_an_hour
        with pytest.raises(sw.Interrupted, match="Timeout"), sw.stop_when(sw.TimeoutTermination(0.01)):
            sdk.ask_sync("Hi")
        asyncio.run(sdk.close())
        assert server.client_left.wait(60)
    assert len(server.requests) == 1
