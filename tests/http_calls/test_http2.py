"""Requests share an HTTP/2 connection, so the cut of one must leave it to the others."""

import asyncio
import contextlib
import json
import socket
import ssl

import pytest

import stopwhen as sw
from support import eventually, needs

pytestmark = needs("httpx", "httpx2", "hypercorn", "trustme")
STREAMED = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}], "stream": True}
CHUNK = b"data: %s\n\n" % json.dumps({"choices": [{"index": 0, "delta": {"content": "and "}}]}).encode()


class Dripping:
    """An ASGI app that streams until it is told to finish."""

    def __init__(self):
        self.peers, self.started, self.finish = [], asyncio.Event(), asyncio.Event()

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        self.peers.append((scope["http_version"], scope["client"]))
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        while not self.finish.is_set():
            await send({"type": "http.response.body", "body": CHUNK, "more_body": True})
            self.started.set()
            await asyncio.sleep(0.01)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


@contextlib.asynccontextmanager
async def serving(app, scheme, folder):
    """Gives a client's options."""
    import trustme
    from hypercorn.asyncio import serve
    from hypercorn.config import Config

    config, trust, over = Config(), ssl.create_default_context(), asyncio.Event()
    if scheme == "https":
        authority = trustme.CA()
        authority.configure_trust(trust)
        config.certfile = config.keyfile = str(folder / "server.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(config.certfile)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/v1"
    config.bind, config.errorlog = [f"fd://{listener.detach()}"], None
    server = asyncio.create_task(serve(app, config, shutdown_trigger=over.wait))
    try:
        yield {"base_url": url, "verify": trust, "http2": True, "http1": scheme == "https"}
    finally:
        app.finish.set()
        over.set()
        await server


@pytest.mark.parametrize("scheme", ["https", "http"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("library", ["httpx", "httpx2"])
async def test_a_deadline_ends_one_stream_and_another_on_its_connection_goes_on(
    library, is_async, scheme, tmp_path, held_clock
):
    async def pass_the_deadline():
        await eventually(lambda: len(app.peers) == 2)
        held_clock.skip_an_hour()

    async def ask():
        arguments = {"url": "/chat/completions", "json": STREAMED}
        return await (client.post(**arguments) if is_async else asyncio.to_thread(client.post, **arguments))

    httpx, app = __import__(library), Dripping()
    async with serving(app, scheme, tmp_path) as options, contextlib.AsyncExitStack() as stack:
        if is_async:
            client = await stack.enter_async_context(httpx.AsyncClient(**options))
        else:
            client = httpx.Client(**options)
            stack.push_async_callback(asyncio.to_thread, client.close)
        other = asyncio.create_task(ask())
        await app.started.wait()
        passing = asyncio.create_task(pass_the_deadline())
        with pytest.raises(sw.Interrupted, match="Timeout"):
            async with sw.stop_when(sw.TimeoutTermination(0.05)) as handle:
                await ask()
        await passing
        app.finish.set()
        assert (await other).content.endswith(b"[DONE]\n\n")
    assert app.peers == [("2", app.peers[0][1])] * 2
    assert (handle.usage.calls, handle.usage.estimated) == (1, True)
