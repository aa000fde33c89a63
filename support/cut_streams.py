"""A reply with every kind of block, to cut at each of its events, and a client that says when to."""

import contextlib

import anthropic
import openai

from support.sdks import connected
from support.server import Reply, call, events_of, search, think

RICH = (think(), search(), think(), "One. Two.", think(), search(), think(), "Three.", think(), call("work", job="a"))


def cuts(api):
    """The rich reply, hanging at each of its events in turn."""
    return [Reply(*RICH, hang_after=count) for count in range(len(events_of(Reply(*RICH), api)))]


def text_sent(reply, api):
    deltas = {
        "anthropic": lambda event: event.get("delta", {}).get("text"),
        "responses": lambda event: event["type"] == "response.output_text.delta" and event["delta"],
        "chat": lambda event: event["choices"] and event["choices"][0]["delta"].get("content"),
    }
    return "".join(deltas[api](event) or "" for event in events_of(reply, api)[: reply.hang_after])


@contextlib.asynccontextmanager
async def sdk_client(api, server, on_hang=None):
    """`on_hang` is called when the client has read all of a stream that hangs, and waits for more."""

    async def watch(response):
        step, read = server.script[min(server.calls, len(server.script)) - 1], response.aiter_bytes
        limit = getattr(step, "hang_after", None)

        async def chunks():
            received = b""
            async with contextlib.aclosing(read()) as source:
                while True:
                    if received.count(b"\n\n") == limit:
                        on_hang()
                    if (chunk := await anext(source, None)) is None:
                        return
                    received += chunk
                    yield chunk

        if limit is not None and response.is_success:
            response.aiter_bytes = chunks

    sdk = anthropic if api == "anthropic" else openai
    http = sdk.DefaultAsyncHttpxClient(event_hooks={"response": [watch]}, verify=False)  # loading certificates is slow
    async with connected(api, "async", server, max_retries=0, http_client=http) as connection:
        yield connection.client
