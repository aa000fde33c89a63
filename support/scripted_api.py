"""A conformance `Model` behind OpenAI's chat completions API on loopback, for drivers that use a real client.

    AsyncOpenAI(base_url=url_of(model), api_key="none", max_retries=0)

The model's steps run on the event loop that asked for the URL, and are cancelled if the client hangs up.
"""

import asyncio
import atexit
import concurrent.futures
import functools
import itertools
import json
import select
import weakref
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

from . import provider_server
from .drivers import TOKENS, Request

_models, _loops, _numbers = weakref.WeakValueDictionary(), weakref.WeakKeyDictionary(), itertools.count()


def url_of(model):
    key = str(next(_numbers))
    _models[key], _loops[model] = model, asyncio.get_running_loop()
    return f"{_server().root}/{key}/v1"


@functools.cache
def _server():
    server = provider_server.ProviderServer()
    server.RequestHandlerClass = _Handler
    atexit.register(server.__enter__().__exit__)
    return server


def _text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


class _Handler(BaseHTTPRequestHandler):
    send = provider_server._Handler.send
    log_message = provider_server._Handler.log_message

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model, messages = _models[self.path.split("/")[1]], body["messages"]
        task = [_text(message) for message in messages if message["role"] == "user"][-1]
        request = Request(task, list(map(_text, messages)), set(provider_server._chat_faults(body, None)))
        pending = asyncio.run_coroutine_threadsafe(model.reply(request), _loops[model])
        while not concurrent.futures.wait([pending], 0.005).done and not pending.cancelled():
            if select.select([self.connection], [], [], 0)[0]:
                with suppress(RuntimeError):  # the test's loop has closed
                    pending.cancel()
                return
        with suppress(ConnectionError, concurrent.futures.CancelledError):
            self.answer(body, pending)

    def answer(self, body, pending):
        if error := pending.exception():
            return self.send(503, "application/json", json.dumps({"error": {"message": repr(error)}}))
        reply = pending.result()
        blocks = [*filter(None, [reply.text]), *(provider_server.call(call.name) for call in reply.calls)]
        whole, events = provider_server._chat(
            provider_server.Reply(*blocks, usage=TOKENS), next(_numbers), body["model"]
        )
        if not body.get("stream"):
            return self.send(200, "application/json", json.dumps(whole))
        with_usage = (body.get("stream_options") or {}).get("include_usage")
        frames = (provider_server._frame(event) for event in events if with_usage or "usage" not in event)
        return self.send(200, "text/event-stream", "".join(frames))
