"""A loopback server that speaks Anthropic Messages, OpenAI Responses and OpenAI chat completions from one script.

Like the real providers, it answers 400 to a history that is not whole, and lists why in `rejected`.

    with ProviderServer(Reply(think(), text("Hi"), call("work"), hang_after=5), "Done") as server:
        AsyncAnthropic(base_url=server.root, ...) or AsyncOpenAI(base_url=server.url, ...)
"""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

APIS = ("anthropic", "responses", "chat")
_SOURCE = "https://example.com/found"


def think(thought="Let me think."):
    return {"kind": "think", "text": thought}


def text(words):
    return {"kind": "text", "text": words}


def call(name, **arguments):
    return {"kind": "call", "name": name, "input": arguments}


def search(query="news"):
    """A web search that the provider runs, with its result. Chat completions leaves out this and `think`."""
    return {"kind": "search", "input": {"query": query}}


class Reply:
    """Blocks, where a string is text. Each text, thought and input is streamed in two halves.

    With `hang_after`, a stream hangs after that many events, and a plain request at once, until the client leaves.
    `usage` is (input, output), sent as it is, or None for none. `model` defaults to the one that was asked for.
    """

    def __init__(self, *blocks, hang_after=None, usage=(60, 40), model=None, is_at_limit=False):
        self.blocks = [text(block) if isinstance(block, str) else block for block in blocks]
        self.hang_after, self.usage, self.model, self.is_at_limit = hang_after, usage, model, is_at_limit

    def events(self, api):
        """What a stream of this reply sends, for choosing `hang_after`."""
        return _RENDER[api](self, 0, "model")[1]


class ProviderServer(ThreadingHTTPServer):
    """Each step is a `Reply` or a single block. The last one repeats. `requests` holds the accepted ones."""

    def __init__(self, *steps):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.steps = [step if isinstance(step, Reply) else Reply(step) for step in steps]
        self.requests, self.rejected = [], []
        self.hanging, self.client_left = threading.Event(), threading.Event()
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.lock = threading.Lock()
        self.stored = {}  # Responses: the whole conversation, by the id of each response that was completed.
        self.follower = {}  # Responses: the id of the item that came after each reasoning item.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    timeout = 60

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = {"messages": "anthropic", "responses": "responses", "completions": "chat"}[
            self.path.split("?")[0].rsplit("/", 1)[1]
        ]
        if faults := list(_FAULTS[api](request, server)):
            server.rejected += faults
            error = {"type": "invalid_request_error", "message": "; ".join(faults)}
            return self.send(400, "application/json", json.dumps({"type": "error", "error": error}))
        with server.lock:
            number = len(server.requests)
            server.requests.append(request)
        reply = server.steps[min(number, len(server.steps) - 1)]
        body, events = _RENDER[api](reply, number, reply.model or request["model"])
        if api == "responses":
            ids = [item["id"] for item in body["output"]]
            server.follower.update({a: b for a, b in pairwise(ids) if a.startswith("rs_")})
            if reply.hang_after is None or reply.hang_after >= len(events):
                server.stored[body["id"]] = _items(request, server) + body["output"]
        with suppress(ConnectionError):
            if request.get("stream"):
                if api == "chat" and not request.get("stream_options", {}).get("include_usage"):
                    events = [event for event in events if "usage" not in event]
                self.send(200, "text/event-stream", "".join(map(_frame, events[: reply.hang_after])))
            elif reply.hang_after is None:
                self.send(200, "application/json", json.dumps(body))
            if reply.hang_after is not None:
                server.hanging.set()
                self.rfile.read(1)
        if reply.hang_after is not None:
            server.client_left.set()
        return None

    def send(self, status, content_type, content):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content.encode())


def _frame(event):
    if event == "[DONE]":
        return "data: [DONE]\n\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"


class Pieces(str):
    """A text that is streamed in these pieces."""

    def __new__(cls, pieces):
        whole = super().__new__(cls, "".join(pieces))
        whole.pieces = list(pieces)
        return whole


def _halves(whole):
    return getattr(whole, "pieces", None) or (whole[: len(whole) // 2], whole[len(whole) // 2 :])


def _arguments(block):
    """A call's `arguments` stand in for the JSON of its input, wherever that is sent as text."""
    return block.get("arguments") or json.dumps(block["input"])


def _usage(reply, input_name, output_name):
    if reply.usage is None:
        return None
    return {input_name: reply.usage[0], output_name: reply.usage[1], "total_tokens": sum(n or 0 for n in reply.usage)}


# Each of the three renderers gives a reply as (the plain body, the events of a stream).


def _anthropic(reply, number, model):
    parts = []  # (the whole block, what its start event leaves empty, its deltas)
    for index, block in enumerate(reply.blocks):
        kind, tag = block["kind"], f"{number}_{index}"
        if kind == "text":
            deltas = [{"type": "text_delta", "text": half} for half in _halves(block["text"])]
            parts.append(({"type": "text", "text": block["text"]}, {"text": ""}, deltas))
        elif kind == "think":
            deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(block["text"])]
            deltas.append({"type": "signature_delta", "signature": f"signed_{tag}"})
            whole = {"type": "thinking", "thinking": block["text"], "signature": f"signed_{tag}"}
            parts.append((whole, {"thinking": "", "signature": ""}, deltas))
        else:
            halves = ("", *_halves(_arguments(block)))
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves]
            whole = {"type": "tool_use", "id": f"toolu_{tag}", "name": block.get("name"), "input": block["input"]}
            if kind == "search":
                whole.update(type="server_tool_use", id=f"srvtoolu_{tag}", name="web_search")
            parts.append((whole, {"input": {}}, deltas))
            if kind == "search":
                hit = {"type": "web_search_result", "url": _SOURCE, "title": "Found", "encrypted_content": "sealed"}
                parts.append(({"type": "web_search_tool_result", "tool_use_id": whole["id"], "content": [hit]}, {}, []))
    usage = reply.usage and {"input_tokens": reply.usage[0], "output_tokens": reply.usage[1]}
    reason = "tool_use" if any(block["kind"] == "call" for block in reply.blocks) else "end_turn"
    ending = {"stop_reason": "max_tokens" if reply.is_at_limit else reason, "stop_sequence": None}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model}
    opening = {**message, "content": [], "stop_reason": None, "usage": usage and {**usage, "output_tokens": 1}}
    events = [{"type": "message_start", "message": opening}]
    for index, (whole, empty, deltas) in enumerate(parts):
        events.append({"type": "content_block_start", "index": index, "content_block": {**whole, **empty}})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]
    return {**message, **ending, "content": [part[0] for part in parts], "usage": usage}, events


def _responses(reply, number, model):
    output, events = [], []
    for index, block in enumerate(reply.blocks):
        kind, tag, words = block["kind"], f"{number}_{index}", block.get("text")
        if kind == "text":
            part, at = {"type": "output_text", "text": words, "annotations": []}, {"content_index": 0, "logprobs": []}
            item = {"type": "message", "id": f"msg_{tag}", "role": "assistant", "content": [part]}
            empty = {"content": []}
            steps = [("content_part.added", {**at, "part": {**part, "text": ""}})]
            steps += [("output_text.delta", {**at, "delta": half}) for half in _halves(words)]
            steps += [("output_text.done", {**at, "text": words}), ("content_part.done", {**at, "part": part})]
        elif kind == "think":
            part, at = {"type": "summary_text", "text": words}, {"summary_index": 0}
            item = {"type": "reasoning", "id": f"rs_{tag}", "summary": [part], "encrypted_content": f"sealed_{tag}"}
            empty = {"summary": [], "encrypted_content": None}
            steps = [("reasoning_summary_part.added", {**at, "part": {**part, "text": ""}})]
            steps += [("reasoning_summary_text.delta", {**at, "delta": half}) for half in _halves(words)]
            steps.append(("reasoning_summary_text.done", {**at, "text": words}))
            steps.append(("reasoning_summary_part.done", {**at, "part": part}))
        elif kind == "call":
            named = {"name": block["name"], "arguments": _arguments(block)}
            item = {"type": "function_call", "id": f"fc_{tag}", "call_id": f"call_{tag}", **named}
            empty = {"arguments": ""}
            steps = [("function_call_arguments.delta", {"delta": half}) for half in _halves(named["arguments"])]
            steps.append(("function_call_arguments.done", named))
        else:
            item = {"type": "web_search_call", "id": f"ws_{tag}", "action": {"type": "search", **block["input"]}}
            empty = {"action": {"type": "search"}}
            steps = [(f"web_search_call.{stage}", {}) for stage in ("in_progress", "searching", "completed")]
        output.append({**item, "status": "completed"})
        steps.insert(0, ("output_item.added", {"item": {**item, **empty, "status": "in_progress"}}))
        steps.append(("output_item.done", {"item": output[-1]}))
        where = {"output_index": index, "item_id": item["id"]}
        events += [{"type": f"response.{name}", **where, **fields} for name, fields in steps]
    usage = _usage(reply, "input_tokens", "output_tokens")
    if usage:
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
    body = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": model, "status": "completed"}
    body.update(output=output, usage=usage, tools=[], tool_choice="auto", parallel_tool_calls=True)
    opening = {"type": "response.created", "response": {**body, "status": "in_progress", "output": [], "usage": None}}
    if reply.is_at_limit:
        body.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
    events = [opening, *events, {"type": f"response.{body['status']}", "response": body}]
    return body, [{**event, "sequence_number": index} for index, event in enumerate(events)]


def _chat(reply, number, model):
    words, calls, deltas = "", [], [{"role": "assistant", "content": ""}]
    for index, block in enumerate(reply.blocks):
        if block["kind"] == "text":
            words += block["text"]
            deltas += [{"content": half} for half in _halves(block["text"])]
        elif block["kind"] == "call":
            head, arguments = {"id": f"call_{number}_{index}", "type": "function"}, _arguments(block)
            pieces = [{**head, "function": {"name": block["name"], "arguments": ""}}]
            pieces += [{"function": {"arguments": half}} for half in _halves(arguments)]
            deltas += [{"tool_calls": [{"index": len(calls), **piece}]} for piece in pieces]
            calls.append({**head, "function": {"name": block["name"], "arguments": arguments}})
    finish, usage = "tool_calls" if calls else "stop", _usage(reply, "prompt_tokens", "completion_tokens")
    finish = "length" if reply.is_at_limit else finish
    envelope = {"id": f"reply_{number}", "created": 1, "model": model, "object": "chat.completion.chunk"}
    events = [{**envelope, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append({**envelope, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    events += [{**envelope, "choices": [], "usage": usage}, "[DONE]"]
    message = {"role": "assistant", "content": words or None, **({"tool_calls": calls} if calls else {})}
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    return {**envelope, "object": "chat.completion", "choices": choices, "usage": usage}, events


# What each provider refuses.


def _unpaired(calls, results):
    yield from (f"the call {name} has no result" for name in calls if name not in results)
    yield from (f"the result {name} has no call" for name in results if name not in calls)
    if len(set(results)) < len(results):
        yield "a call has two results"


def _anthropic_faults(request, server):
    turns = []  # Messages in a row from one role are one turn.
    for message in request["messages"]:
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not blocks:
            yield "a message is empty"
        if turns and turns[-1][0] == message["role"]:
            turns[-1][1].extend(blocks)
        else:
            turns.append((message["role"], list(blocks)))
    asked = []
    for role, blocks in turns:
        for block in blocks:
            if block["type"] == "text" and not block["text"].strip():
                yield "a text block is empty"
            if block["type"] == "thinking" and not block.get("signature"):
                yield "thinking has no signature"
            if block["type"].endswith("tool_use") and not isinstance(block.get("input"), dict):
                yield "a tool's input is no object"
        if role == "assistant" and blocks and blocks[-1]["type"].endswith("thinking"):
            yield "an assistant message ends in thinking"
        yield from _unpaired(asked, [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"])
        asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
        yield from _unpaired(
            [block["id"] for block in blocks if block["type"] == "server_tool_use"],
            [block["tool_use_id"] for block in blocks if block["type"].endswith("_tool_result")],
        )
    yield from _unpaired(asked, [])


def _items(request, server):
    given = request["input"]
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return server.stored.get(request.get("previous_response_id"), []) + given


def _responses_faults(request, server):
    if (previous := request.get("previous_response_id")) and previous not in server.stored:
        yield f"the previous response {previous} was not found"
    items = _items(request, server)
    ids = [item.get("id") for item in items]
    for item, after in zip(items, [*items[1:], {}], strict=False):
        from_model = after.get("role") == "assistant" or after.get("type", "").endswith(("_call", "reasoning"))
        if item.get("type") == "reasoning" and not from_model:
            yield f"the reasoning item {item.get('id')} lacks the item that follows it"
    for reasoning, follower in list(server.follower.items()):
        if follower in ids and reasoning not in ids:
            yield f"the item {follower} lacks its reasoning item"
    yield from _unpaired(
        [item["call_id"] for item in items if item.get("type") == "function_call"],
        [item["call_id"] for item in items if item.get("type") == "function_call_output"],
    )


def _chat_faults(request, server):
    asked, answered = [], []
    for message in request["messages"]:
        if message["role"] == "tool":
            answered.append(message["tool_call_id"])
            continue
        yield from _unpaired(asked, answered)
        asked, answered = [one["id"] for one in message.get("tool_calls") or []], []
        if message["role"] == "assistant" and message.get("content") is None and not asked:
            yield "an assistant message has neither content nor tool calls"
    yield from _unpaired(asked, answered)


_RENDER = {"anthropic": _anthropic, "responses": _responses, "chat": _chat}
_FAULTS = {"anthropic": _anthropic_faults, "responses": _responses_faults, "chat": _chat_faults}
