"""Patching is late and inert, and our failures are not the user's."""

import asyncio
import contextlib
import io
import json
import logging
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import stopwhen as sw
from support import needs
from support.sdks import EVERY_WAY, REQUIRED, Bedrock, Chat, connected
from support.server import Rejection, Reply, Server, call

pytestmark = needs(*REQUIRED, "httpx", "httpx2")
NO_LIMIT = sw.MaxMessageTermination(1000)
HELLO = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
STREAMED = {**HELLO, "stream": True}


def in_a_new_process(program, *arguments, **environment):
    import os

    command = [sys.executable, "-W", "error::UserWarning", "-c", textwrap.dedent(program), *arguments]
    root, environment = Path(__file__).parents[2], {**os.environ, **environment}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


async def post(library, url, body, headers=None):
    """Gives the bytes that the caller gets."""
    if library == "aiohttp":
        import aiohttp

        async with aiohttp.ClientSession() as session, session.post(url, json=body, headers=headers) as response:
            return b"".join([line async for line in response.content])
    if library == "requests":
        return __import__("requests").post(url, json=body, headers=headers).content
    httpx = __import__(library.removesuffix(" sync"))
    if library.endswith("sync"):
        with httpx.Client(verify=False) as client:
            response = client.post(url, json=body, headers=headers)
    else:
        async with httpx.AsyncClient(verify=False) as client:
            response = await client.post(url, json=body, headers=headers)
    assert response.elapsed.total_seconds() >= 0 and json.loads(response.request.content) == body
    return response.content


every_library = pytest.mark.parametrize(
    "library", ["httpx", "httpx sync", "httpx2", "httpx2 sync", "aiohttp", "requests"]
)

UNPATCHED = """
    import asyncio, concurrent.futures, sys, httpx, stopwhen as sw

    def hooks():
        return httpx.Client._send_single_request, concurrent.futures.ThreadPoolExecutor.submit, len(sys.meta_path)
    before = hooks()
"""


def test_nothing_is_patched_by_an_import_a_plain_condition_or_a_run_of_ones_own():
    program = """
    async def main():
        await sw.TokenUsageTermination(5)([])
        async with sw.Run(sw.TokenUsageTermination(5)):
            pass
    asyncio.run(main())
    print(hooks() == before, hasattr(hooks()[0], "__wrapped__"))
    import warnings
    warnings.filterwarnings("ignore", "The stop_when block saw no model call")
    with sw.stop_when(sw.MaxMessageTermination(5)):
        print(hooks() == before, "aiohttp" in sys.modules or "botocore" in sys.modules)
    """
    assert in_a_new_process(UNPATCHED + program) == ["True", "False", "False", "False"]


def test_patching_can_be_forbidden():
    program = """
    try:
        with sw.stop_when(sw.TokenUsageTermination(5)):
            print(hooks() == before)
    except sw.StopwhenWarning as warning:
        print("STOPWHEN_PATCH=0" in str(warning))
    """
    assert in_a_new_process(UNPATCHED + program, STOPWHEN_PATCH="0") == ["True", "True"]


def test_libraries_that_are_first_imported_inside_the_block_are_seen_and_cut():
    program = """
    import asyncio, sys, warnings, stopwhen as sw
    from support.sdks import connected
    from support.server import Reply, Server

    async def main():
        for name, mode in [("chat", "sync"), ("bedrock", "sync"), ("gemini", "async")]:
            with Server("Hi", lambda request: handle.stop() or Reply("Slow", hang_after=0)) as server:
                with sw.stop_when(sw.MaxMessageTermination(5)) as handle:
                    async with connected(name, mode, server) as sdk:
                        await sdk.ask("Hi")
                        (error,) = await asyncio.gather(sdk.ask("Hi"), return_exceptions=True)
                        print(type(error), handle.usage.calls)
    assert not {"httpx2", "httpcore2", "botocore", "aiohttp"} & sys.modules.keys()
    asyncio.run(main())
    print(type(sys.modules["httpx2"].__loader__).__name__)
    """
    assert in_a_new_process(program) == ["<class", "'stopwhen.Interrupted'>", "2"] * 3 + ["SourceFileLoader"]


@every_library
@pytest.mark.parametrize("gzip", [False, True])
async def test_a_stream_has_the_very_bytes_that_it_would_have_had(library, gzip):
    for body in (STREAMED, {**STREAMED, "stream_options": {"include_usage": True}}, HELLO):
        with Server(lambda request: setattr(request, "number", 0) or 'Say "usage": null', gzip=gzip) as server:
            plain = await post(library, f"{server.url}/chat/completions", body)
            with sw.stop_when(NO_LIMIT) as handle:
                assert await post(library, f"{server.url}/chat/completions", body) == plain
        assert (handle.usage.total_tokens, handle.usage.estimated) == (100, False)
        assert (server.served[0].raw == server.served[1].raw) == (body is not STREAMED)


@every_library
async def test_other_requests_and_those_outside_a_block_are_untouched(library):
    with Server("Hi") as server:
        with pytest.warns(sw.StopwhenWarning, match="saw no"), sw.stop_when(sw.MaxMessageTermination(0)) as handle:
            for path in ("/v1/moderations", "/v1/messages/count_tokens", "/v1/responses/input_tokens"):
                assert json.loads(await post(library, server.root + path, STREAMED)) == STREAMED
            server.script = [404]
            for path in ("/channels/1/messages", "/forms/1/responses"):
                await post(library, server.root + path, {"content": "Hello"})
        server.script = ["Hi"]
        await post(library, f"{server.url}/chat/completions", STREAMED)
    assert len(server.requests) == 6 and server.served[0].body == STREAMED and handle.usage.calls == 0


@every_library
@pytest.mark.parametrize("header", [("Authorization", "AWS4-HMAC-SHA256 Credential=none"), ("Content-Digest", "none")])
async def test_a_signed_body_is_never_edited(library, header):
    with Server("Some words.") as server, sw.stop_when(NO_LIMIT) as handle:
        await post(library, f"{server.url}/chat/completions", STREAMED, dict([header]))
    assert server.served[0].body == STREAMED and handle.usage.estimated and handle.usage.output_tokens >= 3


@every_library
async def test_a_server_that_rejects_the_request_for_usage_is_asked_once(library):
    rejection = Rejection("Unknown field: stream_options")
    with Server(lambda request: rejection if "stream_options" in request else "Hi") as server:
        with sw.stop_when(NO_LIMIT) as handle:
            for _ in range(3):
                assert b"[DONE]" in await post(library, f"{server.url}/chat/completions", STREAMED)
    assert ["stream_options" in request for request in server.requests] == [True, False, False, False]
    assert handle.usage.calls == 3 and handle.usage.estimated


async def test_the_rejection_of_a_callers_own_request_for_usage_says_nothing_of_other_requests():
    asking = {**STREAMED, "messages": [], "stream_options": {"include_usage": True}}
    with Server(lambda request: "Hi" if request.body["messages"] else 400) as server:
        with sw.stop_when(NO_LIMIT) as handle:
            for body in (asking, STREAMED):
                await post("httpx", f"{server.url}/chat/completions", body)
    assert (handle.usage.calls, handle.usage.estimated) == (1, False)


async def test_another_rejection_reaches_the_caller_and_is_not_remembered():
    with Server(400) as server, sw.stop_when(NO_LIMIT) as handle:
        assert b"Refused" in await post("httpx", f"{server.url}/chat/completions", STREAMED)
        server.script = ["Hi"]
        await post("httpx", f"{server.url}/chat/completions", STREAMED)
    assert (handle.usage.calls, handle.usage.estimated) == (1, False)


@every_library
@pytest.mark.parametrize("body", [HELLO, STREAMED], ids=["plain", "stream"])
async def test_a_response_that_we_cannot_read_goes_through_with_one_warning(library, body):
    def odd(sent):
        return (
            {**sent, "choices": "SECRET"}
            if (sent["choices"] and "delta" not in str(sent)) or "role" in str(sent)
            else sent
        )

    body = {**body, "stream_options": {"include_usage": True}} if body is STREAMED else body
    with Server(lambda request: setattr(request, "number", 0) or "Hi", edit=odd) as server:
        plain = await post(library, f"{server.url}/chat/completions", body)
        with pytest.warns(sw.StopwhenWarning, match="could not be read") as caught:
            with sw.stop_when(sw.MaxMessageTermination(2)) as handle:
                for _ in range(2):
                    assert await post(library, f"{server.url}/chat/completions", body) == plain
    assert len(caught) == 1 and "SECRET" not in str(caught[0].message) and handle.usage.calls == 2 and handle.last_stop


async def test_a_request_that_we_cannot_read_goes_through_too():
    with Server("Hi") as server, sw.stop_when(sw.LoopTermination()) as handle:
        await post("httpx", f"{server.url}/chat/completions", {**HELLO, "messages": [None]})
    assert handle.usage.total_tokens == 100


@pytest.mark.parametrize(("name", "mode"), EVERY_WAY)
async def test_we_log_only_the_stop_and_nothing_holds_a_key_or_a_prompt(name, mode, caplog):
    caplog.set_level(logging.DEBUG, "stopwhen")
    with Server(call("search")) as server:
        async with connected(name, mode, server) as sdk:
            with pytest.raises(sw.Interrupted) as caught, sw.stop_when(sw.TokenUsageTermination(1)) as handle:
                await sdk.work("A secret prompt")
    (logged,) = [record for record in caplog.records if record.name.startswith("stopwhen")]
    assert "secret" not in repr((vars(logged), caught.value, vars(caught.value), handle.usage, handle.progress()))


@pytest.mark.parametrize("library", ["httpx", "httpx2", "httpx sync", "aiohttp"])
async def test_calls_that_wait_for_a_connection_are_not_sent_after_the_stop(library):
    import aiohttp

    async def one(client):
        if library == "httpx sync":
            return await asyncio.to_thread(client.post, url, json=HELLO)
        response = await client.post(url, json=HELLO)
        return await response.read() if library == "aiohttp" else response

    async with contextlib.AsyncExitStack() as stack:
        if library == "aiohttp":
            client = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1)))
        else:
            httpx = __import__(library.removesuffix(" sync"))
            options = {"limits": httpx.Limits(max_connections=1), "verify": False}
            sync = library.endswith("sync")
            client = (
                stack.enter_context(httpx.Client(**options))
                if sync
                else await stack.enter_async_context(httpx.AsyncClient(**options))
            )
        with Server("Hi") as server:
            url = f"{server.url}/chat/completions"
            with sw.stop_when(sw.TokenUsageTermination(200)) as handle:
                outcomes = await asyncio.gather(*(one(client) for _ in range(12)), return_exceptions=True)
            refused = sum(isinstance(outcome, sw.Interrupted) for outcome in outcomes)
            # aiohttp frees a connection before its response has been read.
            assert 12 - refused == server.calls == handle.usage.calls <= 3
            await one(client)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_redirected_call_and_one_whose_body_is_an_iterator_are_seen(is_async):
    import httpx

    def pieces():
        yield json.dumps(STREAMED).encode()

    async def pieces_async():
        yield json.dumps(STREAMED).encode()

    with Server("Hi") as server, sw.stop_when(NO_LIMIT) as handle:
        url, headers = f"{server.url}/chat/completions", {"Content-Type": "application/json"}
        moved = httpx.MockTransport(lambda request: httpx.Response(307, headers={"Location": url}))
        options = {"mounts": {"http://moved.invalid": moved}, "follow_redirects": True, "verify": False}
        if is_async:
            async with httpx.AsyncClient(**options) as client:
                await client.post("http://moved.invalid/v1/chat/completions", json=STREAMED)
                await client.post(url, content=pieces_async(), headers=headers)
        else:
            with httpx.Client(**options) as client:
                client.post("http://moved.invalid/v1/chat/completions", json=STREAMED)
                client.post(url, content=pieces(), headers=headers)
    assert (server.calls, handle.usage.total_tokens, handle.usage.estimated) == (2, 200, False)


@pytest.mark.parametrize("as_body", [bytes, io.BytesIO])
def test_claude_through_boto3s_invoke_model(as_body):
    body = json.dumps({"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": []}).encode()
    with Server("Hi") as server, contextlib.closing(Bedrock(server).client) as client:
        with sw.stop_when(NO_LIMIT) as handle:
            whole = json.load(client.invoke_model(modelId="claude", body=as_body(body))["body"])
            events = list(client.invoke_model_with_response_stream(modelId="claude", body=as_body(body))["body"])
    assert whole == server.bodies[0] and len(events) > 3 and handle.usage.total_tokens == server.tokens == 200


async def test_httpx_over_aiohttp_is_one_call():
    import aiohttp
    import httpx

    class OverAiohttp(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            async with aiohttp.request("POST", str(request.url), data=request.content) as response:
                return httpx.Response(response.status, content=await response.read())

    with Server("Hi") as server, sw.stop_when(NO_LIMIT) as handle:
        async with httpx.AsyncClient(transport=OverAiohttp()) as client:
            assert b'"usage"' not in (await client.post(f"{server.url}/chat/completions", json=STREAMED)).content
    assert (handle.usage.calls, handle.usage.total_tokens) == (1, 100)


@needs("trio")
def test_a_call_on_trio_is_counted():
    import trio

    with Server("Hi") as server, sw.stop_when(NO_LIMIT) as handle:
        trio.run(post, "httpx", f"{server.url}/chat/completions", STREAMED)
    assert handle.usage.total_tokens == 100


def capped_at_two(server, mode, **options):
    import httpx

    async def main():
        http = (httpx.AsyncClient if mode.startswith("async") else httpx.Client)(verify=False)
        try:
            with pytest.raises(sw.Interrupted), sw.stop_when(sw.TokenUsageTermination(200)) as handle:
                for _ in range(3):
                    response = http.post(f"{server.url}/chat/completions", json=STREAMED if "stream" in mode else HELLO)
                    assert (
                        b'"usage"' not in (await response if mode.startswith("async") else response).content
                        or "stream" not in mode
                    )
        finally:
            await http.aclose() if mode.startswith("async") else http.close()
        return handle.usage

    assert asyncio.run(main()).total_tokens == 200


@needs("vcr")
@pytest.mark.parametrize("mode", Chat.modes)
def test_beside_vcrpy(mode, tmp_path):
    import vcr

    with Server("Hi") as server:
        for record_mode in ("once", "none"):
            with vcr.use_cassette(tmp_path / "cassette.yaml", record_mode=record_mode):
                capped_at_two(server, mode)
    assert server.calls == 2


@needs("respx")
@pytest.mark.parametrize("mode", Chat.modes)
def test_beside_respx(mode):
    import respx

    with Server("Hi") as server:
        asked = {**STREAMED, "stream_options": {"include_usage": True}} if "stream" in mode else HELLO
        content = asyncio.run(post("httpx", f"{server.url}/chat/completions", asked))
        with respx.mock:
            route = respx.post(f"{server.url}/chat/completions").respond(content=content)
            capped_at_two(server, mode)
            assert route.call_count == 2
    assert server.calls == 1


@needs("respx", "opentelemetry")
@pytest.mark.parametrize("mode", Chat.modes)
def test_beside_opentelemetry(mode):
    from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter, instrumentor = TracerProvider(), InMemorySpanExporter(), HTTPXClientInstrumentor()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentor.instrument(tracer_provider=provider)
    try:
        with Server(Reply("Hi")) as server:
            capped_at_two(server, mode)
    finally:
        instrumentor.uninstrument()
    assert len(exporter.get_finished_spans()) == 2 and all("traceparent" in sent.headers for sent in server.served)


@needs("urllib3")
def test_urllib3_may_have_a_number_as_a_header_and_a_pipe_as_a_body():
    import urllib3

    reading, writing = os.pipe()
    os.write(writing, b'{"text": "Hi"}')
    os.close(writing)
    with Server("Fine.") as server, urllib3.PoolManager() as pool, sw.stop_when(NO_LIMIT) as handle:
        assert pool.request("POST", f"{server.url}/chat/completions", json=STREAMED, headers={"X-Try": 1}).status == 200
        with open(reading, "rb") as pipe:
            pool.request("POST", f"{server.root}/rooms/1/messages", body=pipe, headers={"Content-Length": "14"})
    assert server.requests[-1].body == {"text": "Hi"} and handle.usage.calls == 1


def test_an_import_hook_without_find_spec_is_passed_over():
    program = """
    import sys, types, warnings, stopwhen as sw

    warnings.simplefilter("ignore")
    with sw.stop_when(sw.MaxMessageTermination(5)):
        sys.meta_path.append(types.SimpleNamespace(find_module=lambda *_: None))
        sys.path.clear()
        try:
            import aiohttp
        except ImportError:
            print("absent")
    """
    assert in_a_new_process(program) == ["absent"]
