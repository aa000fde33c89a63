"""A block follows its work into threads, generators and gateways, and no further."""

import asyncio
import contextvars
import inspect
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import pytest

import stopwhen as sw
from support import needs
from support.sdks import Chat, connected
from support.server import Server

pytestmark = needs("openai", "httpx")
THREE = sw.MaxMessageTermination(3)


@pytest.fixture
def server():
    with Server("Fine.") as running:
        yield running


@pytest.fixture
def ask(server):
    sdk = Chat(server)
    with sdk.client:
        yield lambda: sdk.ask_sync("Hi").text


def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.mark.parametrize("way", ["thread", "thread of a thread", "apply", "map"])
def test_work_in_a_thread_is_the_blocks(server, ask, way):
    def work(*_):
        with suppress(sw.Interrupted):
            for _ in range(9):
                ask()

    with sw.stop_when(THREE) as handle, ThreadPool(1) as pool:
        {
            "thread": lambda: in_thread(work),
            "thread of a thread": lambda: in_thread(lambda: in_thread(work)),
            "apply": lambda: pool.apply(work),
            "map": lambda: pool.map(work, [0]),
        }[way]()
    assert server.calls == handle.usage.calls == 3


def test_a_thread_is_free_once_the_block_has_ended_and_keeps_no_button(server, ask):
    jobs, answers = queue.Queue(), queue.Queue()

    def serve():
        for _ in iter(jobs.get, None):
            with suppress(sw.Interrupted), sw.stop_when(THREE):
                ask()
            answers.put(ask())

    with sw.RunHandle() as outer, pytest.raises(sw.Interrupted), sw.stop_when(sw.MaxMessageTermination(0)):
        (worker := threading.Thread(target=serve)).start()
        ask()
    outer.stop()
    jobs.put("later")
    jobs.put(None)
    worker.join()
    assert (answers.get_nowait(), server.calls) == ("Fine.", 2)


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ThreadPool])
def test_a_pools_worker_that_starts_in_the_block_serves_others_without_it(server, ask, kind):
    with sw.stop_when(sw.MaxMessageTermination(1)) as handle, kind(1) as pool:
        run = (lambda: pool.submit(ask).result()) if kind is ThreadPoolExecutor else lambda: pool.apply(ask)
        run()
        assert contextvars.Context().run(run) == "Fine."
    assert (server.calls, handle.usage.calls) == (2, 1)


async def test_each_call_of_a_decorated_function_has_a_fresh_block(server, ask):
    @sw.stop_when(THREE)
    def plain(times):
        """Asks."""
        return [ask() for _ in range(times)]

    @sw.stop_when(THREE)
    async def coroutine(times):
        return [await sdk.ask("Hi") for _ in range(times)]

    async with connected("chat", "async", server) as sdk:
        assert [
            len(answers) for answers in (plain(2), plain(2), *await asyncio.gather(coroutine(2), coroutine(2)))
        ] == [2] * 4
        with pytest.raises(sw.Interrupted):
            await coroutine(9)
    with sw.RunHandle() as handle, pytest.raises(sw.Interrupted):
        plain(9)
    assert server.calls == 8 + 3 + 3 and THREE in handle.last_stop
    assert plain.__doc__ == "Asks." and inspect.iscoroutinefunction(coroutine)
    with pytest.raises(TypeError, match="is for a function or a method, got <class 'dict'>"):
        sw.stop_when(THREE)(dict)


def test_generators_hold_wherever_their_steps_are_taken_and_do_not_limit_their_reader(server, ask):
    @sw.stop_when(THREE)
    def answers():
        while True:
            yield ask()

    def step(generator):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, next, generator).result()

    assert inspect.isgeneratorfunction(answers)
    moving, local = answers(), answers()
    for _ in range(3):
        assert step(moving) == next(local) == ask()
    for last in (lambda: step(moving), lambda: next(local)):
        with pytest.raises(sw.Interrupted):
            last()
    assert server.calls == 9 and ask() == "Fine."


async def test_so_do_async_generators(server):
    @sw.stop_when(THREE)
    async def answers():
        while True:
            yield (await sdk.ask("Hi")).text

    async def step(generator):
        return await anext(generator)

    assert inspect.isasyncgenfunction(answers)
    async with connected("chat", "async", server) as sdk:
        moving, local = answers(), answers()
        for _ in range(3):
            assert await asyncio.create_task(step(moving)) == await anext(local) == (await sdk.ask("Hi")).text
        for generator in (moving, local):
            with pytest.raises(sw.Interrupted):
                await anext(generator)
    assert server.calls == 9


async def test_a_decorated_generator_takes_values_and_errors_and_its_block_ends_when_it_is_closed(ask):
    @sw.stop_when(THREE)
    def echo():
        with suppress(KeyError):
            yield (yield ask())
        yield "caught"

    @sw.stop_when(THREE)
    async def async_echo():
        with suppress(KeyError):
            yield (yield ask())
        yield "caught"

    with sw.RunHandle() as handle:
        plain = echo()
        assert (next(plain), plain.send(1), plain.throw(KeyError())) == ("Fine.", 1, "caught") and handle.progress()
        plain.close()
        assert handle.progress() is None
        other = async_echo()
        assert (await anext(other), await other.asend(1), await other.athrow(KeyError())) == ("Fine.", 1, "caught")
        await other.aclose()
        assert handle.progress() is None


def test_the_calls_behind_a_gateway_in_this_process_count_and_the_one_to_it_does_not(server, ask):
    import httpx

    def gateway(request):
        usage = {"prompt_tokens": 120, "completion_tokens": 80}
        return httpx.Response(200, json={"choices": [{"message": {"content": ask() + ask()}}], "usage": usage})

    with httpx.Client(transport=httpx.MockTransport(gateway)) as client:
        with pytest.raises(sw.Interrupted), sw.stop_when(sw.TokenUsageTermination(300)) as handle:
            for _ in range(9):
                client.post("http://127.0.0.1/v1/chat/completions", json={"model": "mine", "messages": []})
    assert server.calls == handle.usage.calls == 3 and handle.usage.total_tokens == 300


def test_a_stream_through_a_gateway_shows_no_usage_that_was_not_asked_for_and_has_one_note(server):
    import httpx

    def gateway(request):
        return httpx.post(f"{server.url}/chat/completions", content=request.content, verify=False)

    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    with httpx.Client(transport=httpx.MockTransport(gateway)) as client:
        with sw.stop_when(sw.MaxMessageTermination(1).nudge("Hurry.")) as handle:
            texts = [client.post("http://127.0.0.1/v1/chat/completions", json=body).text for _ in range(2)]
    assert "usage" not in "".join(texts) and handle.usage.total_tokens == 200
    assert server.served[1].raw.count(b"Hurry.") == 1


def test_a_generator_behind_another_decorator_and_a_static_method_are_limited(server, ask):
    class Service:
        @sw.stop_when(THREE)
        @staticmethod
        def drafts():
            return (ask() for _ in range(9))

    with pytest.raises(sw.Interrupted):
        list(Service().drafts())
    assert server.calls == 3


@pytest.mark.filterwarnings("ignore:The stop_when block saw no model call")
def test_an_async_generator_that_is_left_is_closed_once_as_its_loop_ends():
    events, kept = [], []

    @sw.stop_when(THREE)
    async def drafts():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            events.append("closed")

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: events.append(context))
        kept.append(drafts())
        await anext(kept[0])

    asyncio.run(main())
    assert events == ["closed"]
