"""Each provider's real SDK as plain code uses it, behind one interface.

    async with connected("anthropic", "async stream", server) as sdk:
        answer = await sdk.ask("Hello")       # its text, its tool calls, and the chunks or the response that it came in
        await sdk.work("Hello", tool)         # the usual loop around the model, until a reply calls no tool

A synchronous mode runs in a worker thread, with the caller's context.
"""

import asyncio
import contextlib
import functools
import json
import ssl
from dataclasses import dataclass

MODES = ("sync", "sync stream", "async", "async stream")
_SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
#: Loading certificates would take longer than a test.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@dataclass
class Answer:
    text: str
    #: (id, name, arguments)
    calls: list
    received: list


class Sdk:
    modes = MODES

    def __init__(self, server, mode="sync", **options):
        self.is_async, self.streams = mode.startswith("async"), mode.endswith("stream")
        self.client = self.connect(server, **options)

    def ask_sync(self, history, on_chunk=None):
        response = self.send(self.opened(history))
        if not self.streams:
            return self.read([response])
        chunks = []
        with contextlib.closing(self.chunks_of(response)) as stream:
            for chunk in stream:
                chunks.append(chunk)
                if on_chunk and on_chunk(chunks):
                    return Answer("", [], chunks)
        return self.read(chunks)

    async def ask(self, history, on_chunk=None):
        """The stream is closed early if `on_chunk(chunks so far)` is true."""
        if not self.is_async:
            return await asyncio.to_thread(self.ask_sync, history, on_chunk)
        response = await self.send(self.opened(history))
        if not self.streams:
            return self.read([response])
        chunks = []
        try:
            async for chunk in response:
                chunks.append(chunk)
                if on_chunk and on_chunk(chunks):
                    return Answer("", [], chunks)
        finally:
            await (getattr(response, "close", None) or response.aclose)()
        return self.read(chunks)

    async def work(self, task, tool=lambda arguments: "found", most=30):
        history = self.opened(task)
        for _ in range(most):
            if not (answer := await self.ask(history)).calls:
                break
            results = [tool(arguments) for _, _, arguments in answer.calls]
            results = [await result if asyncio.iscoroutine(result) else result for result in results]
            history = [*history, *self.turn(answer.calls, results)]
        return answer

    def opened(self, history):
        return [self.user(history)] if isinstance(history, str) else history

    def user(self, text):
        return {"role": "user", "content": text}

    def chunks_of(self, response):
        return response

    async def close(self):
        await self.client.close() if self.is_async else self.client.close()


def _stainless(sdk, name, is_async, url, options):
    prefix = "Async" * is_async
    http = options.pop("http_client", None) or getattr(sdk, f"Default{prefix}HttpxClient")(verify=_NO_CERTIFICATES)
    return getattr(sdk, prefix + name)(base_url=url, http_client=http, **{"api_key": "sk-secret"} | options)


class Chat(Sdk):
    model = "gpt-4o"

    def connect(self, server, **options):
        import openai

        return _stainless(openai, "OpenAI", self.is_async, server.url, options)

    def send(self, history):
        tools = [{"type": "function", "function": {"name": "search", "parameters": _SCHEMA}}]
        return self.client.chat.completions.create(model=self.model, messages=history, tools=tools, stream=self.streams)

    def read(self, received):
        parts = [getattr(item.choices[0], "delta" if self.streams else "message") for item in received]
        calls = []
        for piece in (piece for part in parts for piece in part.tool_calls or ()):
            calls += [[piece.id, piece.function.name, ""]] * bool(piece.id)
            calls[-1][2] += piece.function.arguments
        calls = [(key, name, json.loads(arguments)) for key, name, arguments in calls]
        return Answer("".join(part.content or "" for part in parts), calls, received)

    def turn(self, calls, results):
        asked = [
            {"id": i, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}} for i, n, a in calls
        ]
        yield {"role": "assistant", "tool_calls": asked}
        for (key, _, _), result in zip(calls, results, strict=True):
            yield {"role": "tool", "tool_call_id": key, "content": result}


class Responses(Chat):
    def send(self, history):
        tools = [{"type": "function", "name": "search", "parameters": _SCHEMA}]
        return self.client.responses.create(model=self.model, input=history, tools=tools, stream=self.streams)

    def read(self, received):
        response = received[-1].response if self.streams else received[0]
        calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in response.output if i.type == "function_call"]
        return Answer(response.output_text, calls, received)

    def turn(self, calls, results):
        yield from ({"type": "function_call", "call_id": i, "name": n, "arguments": json.dumps(a)} for i, n, a in calls)
        for (key, _, _), result in zip(calls, results, strict=True):
            yield {"type": "function_call_output", "call_id": key, "output": result}


class Anthropic(Sdk):
    model = "claude-sonnet-4-6"

    def connect(self, server, **options):
        import anthropic

        return _stainless(anthropic, "Anthropic", self.is_async, server.root, options)

    def send(self, history):
        options = {"tools": [{"name": "search", "input_schema": _SCHEMA}], "max_tokens": 1000, "stream": self.streams}
        return self.client.messages.create(model=self.model, messages=history, **options)

    def read(self, received):
        if not self.streams:
            blocks = received[0].content
            calls = [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
            return Answer("".join(getattr(block, "text", "") for block in blocks), calls, received)
        deltas = [event for event in received if event.type == "content_block_delta"]
        calls = []
        for event in received:
            if event.type == "content_block_start" and event.content_block.type == "tool_use":
                arguments = "".join(delta.delta.partial_json for delta in deltas if delta.index == event.index)
                calls.append((event.content_block.id, event.content_block.name, json.loads(arguments)))
        return Answer("".join(getattr(event.delta, "text", "") for event in deltas), calls, received)

    def turn(self, calls, results):
        yield {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in calls],
        }
        pairs = zip(calls, results, strict=True)
        yield self.user([{"type": "tool_result", "tool_use_id": call[0], "content": result} for call, result in pairs])


class AnthropicOnBedrock(Anthropic):
    """Signed, and streamed in AWS's frames over httpx."""

    model = "anthropic.claude-sonnet-4-5-20250929-v1:0"

    def connect(self, server, **options):
        import anthropic

        keys = {"aws_access_key": "none", "aws_secret_key": "sk-secret", "aws_region": "us-east-1", "api_key": None}
        return _stainless(anthropic, "AnthropicBedrock", self.is_async, server.root, options | keys)


class Gemini(Sdk):
    """Asynchronous calls go over aiohttp."""

    model = "gemini-2.5-flash"

    def connect(self, server, **options):
        from google import genai

        arguments = {"client_args": {"verify": _NO_CERTIFICATES}, "async_client_args": {"ssl": _NO_CERTIFICATES}}
        arguments["async_client_args"]["verify"] = _NO_CERTIFICATES
        return genai.Client(api_key="sk-secret", http_options={"base_url": server.root, **arguments, **options})

    def user(self, text):
        return {"role": "user", "parts": [{"text": text}]}

    def send(self, history):
        models = (self.client.aio if self.is_async else self.client).models
        config = {"tools": [{"function_declarations": [{"name": "search"}]}]}
        generate = models.generate_content_stream if self.streams else models.generate_content
        return generate(model=self.model, contents=history, config=config)

    def read(self, received):
        parts = [part for item in received for part in item.candidates[0].content.parts]
        calls = [(None, part.function_call.name, part.function_call.args) for part in parts if part.function_call]
        received = [item.model_copy(update={"sdk_http_response": None}) for item in received]
        return Answer("".join(part.text or "" for part in parts if not part.thought), calls, received)

    def turn(self, calls, results):
        yield {"role": "model", "parts": [{"function_call": {"name": n, "args": a}} for _, n, a in calls]}
        answers = [{"name": call[1], "response": {"output": r}} for call, r in zip(calls, results, strict=True)]
        yield {"role": "user", "parts": [{"function_response": answer} for answer in answers]}

    async def close(self):
        await self.client.aio.aclose()
        self.client.close()


@functools.cache
def _aws_session():
    import boto3

    return boto3.Session(aws_access_key_id="none", aws_secret_access_key="sk-secret", region_name="us-east-1")


class Bedrock(Sdk):
    modes = MODES[:2]
    model = "amazon.nova-pro-v1:0"

    def connect(self, server, **options):
        return _aws_session().client("bedrock-runtime", endpoint_url=server.root, **options)

    def user(self, text):
        return {"role": "user", "content": [{"text": text}]}

    def send(self, history):
        tools = {"tools": [{"toolSpec": {"name": "search", "inputSchema": {"json": _SCHEMA}}}]}
        converse = self.client.converse_stream if self.streams else self.client.converse
        return converse(modelId=self.model, messages=history, toolConfig=tools)

    def chunks_of(self, response):
        return response["stream"]

    def read(self, received):
        if not self.streams:
            blocks = received[0]["output"]["message"]["content"]
            calls = [tuple(block["toolUse"].values()) for block in blocks if "toolUse" in block]
            return Answer("".join(block.get("text", "") for block in blocks), calls, blocks)
        deltas = [event["contentBlockDelta"] for event in received if "contentBlockDelta" in event]
        calls = []
        for start in (event["contentBlockStart"] for event in received if "contentBlockStart" in event):
            own = (delta for delta in deltas if delta["contentBlockIndex"] == start["contentBlockIndex"])
            arguments = "".join(delta["delta"]["toolUse"]["input"] for delta in own)
            calls.append((*start["start"]["toolUse"].values(), json.loads(arguments)))
        return Answer("".join(delta["delta"].get("text", "") for delta in deltas), calls, received)

    def turn(self, calls, results):
        asked = [{"toolUse": {"toolUseId": i, "name": n, "input": a}} for i, n, a in calls]
        yield {"role": "assistant", "content": asked}
        answers = [{"toolUseId": call[0], "content": [{"text": r}]} for call, r in zip(calls, results, strict=True)]
        yield {"role": "user", "content": [{"toolResult": answer} for answer in answers]}


SDKS = {
    "chat": Chat,
    "responses": Responses,
    "anthropic": Anthropic,
    "anthropic on bedrock": AnthropicOnBedrock,
    "gemini": Gemini,
    "bedrock": Bedrock,
}
EVERY_WAY = [(name, mode) for name, kind in SDKS.items() for mode in kind.modes]
REQUIRED = ("openai", "anthropic", "aiohttp", "boto3", "google")


@contextlib.asynccontextmanager
async def connected(name, mode, server, **options):
    sdk = SDKS[name](server, mode, **options)
    try:
        yield sdk
    finally:
        await sdk.close()
