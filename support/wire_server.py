"""A loopback server for all five provider APIs, on connections that stay open. Its own count is the truth.

    with WireServer(lambda request: call("search") if request.number < 3 else "Done") as server:
        OpenAI(base_url=server.url), Anthropic(base_url=server.root), and so on

The last step repeats. A step is a `Reply`, one block, a status, or a function that gives one for the `Request`.
"""

import base64
import binascii
import json
import struct
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from .provider_server import (
    Pieces,
    Reply,
    _anthropic,
    _arguments,
    _chat,
    _frame,
    _halves,
    _responses,
    call,
    search,
    think,
)

__all__ = ["APIS", "Pieces", "Raw", "Rejection", "Reply", "WireServer", "call", "rendered", "search", "think"]

APIS = ("chat", "responses", "anthropic", "gemini", "bedrock")
_ENDINGS = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "anthropic",
    "/invoke": "anthropic",
    "/invoke-with-response-stream": "anthropic",
    "enerateContent": "gemini",
    "/converse": "bedrock",
    "/converse-stream": "bedrock",
}


@dataclass
class Request:
    api: str | None
    path: str
    headers: dict
    raw: bytes
    body: dict
    #: How many calls were served before it.
    number: int

    def __contains__(self, text):
        return text in self.raw.decode()

    @property
    def is_streamed(self):
        return bool(self.body.get("stream")) or "stream" in self.path.rpartition("/")[2].lower()


@dataclass
class Raw:
    """The answer of another API: one JSON body, or the `chunks` of a stream. One that `hangs` never ends."""

    body: object = None
    chunks: tuple = ()
    hangs: bool = False


class Rejection(int):
    """A status, with the provider's message."""

    def __new__(cls, message, status=400):
        rejection = super().__new__(cls, status)
        rejection.message = message
        return rejection


class WireServer(ThreadingHTTPServer):
    """`served` has the calls that it has billed, and `requests` all. `drip` is the seconds between a stream's events.

    `edit(body_or_event)` may change what is sent. Any other path is echoed, or answered by `other(request)`.
    """

    request_queue_size = 256
    block_on_close = False

    def __init__(self, *script, gzip=False, drip=0, burst=False, edit=lambda sent: sent, other=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.gzip, self.drip, self.burst, self.edit = script, gzip, drip, burst, edit
        self.other = other
        self.requests, self.served, self.bodies, self.connections = [], [], [], 0
        self.input_tokens = self.output_tokens = 0
        self.hanging, self.client_left, self.lock = threading.Event(), threading.Event(), threading.Lock()
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"

    @property
    def calls(self):
        return len(self.served)

    @property
    def tokens(self):
        return self.input_tokens + self.output_tokens

    def step_for(self, request):
        step = self.script[min(request.number, len(self.script) - 1)]
        step = step(request) if callable(step) else step
        return step if isinstance(step, Reply | int) else Reply(step)

    def think(self):
        """Before each answer."""

    def handle_error(self, request, address):
        with suppress(ConnectionError):
            raise

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def log_message(self, *arguments):
        pass

    def setup(self):
        super().setup()
        self.server.connections += 1

    def do_POST(self):
        server, raw = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if len(raw) < int(self.headers.get("Content-Length", 0)):  # the client was cut while it sent
            return
        path = self.path.partition("?")[0]
        api = next((api for ending, api in _ENDINGS.items() if path.endswith(ending)), None)
        with server.lock:
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Request(api, path, headers, raw, json.loads(raw) if api or server.other else {}, server.calls)
            server.requests.append(request)
            step = server.step_for(request) if api else server.other and server.other(request)
            if isinstance(step, Raw):
                server.served.append(request)
            elif isinstance(step, Reply):
                server.served.append(request)
                server.input_tokens += (step.usage or (0, 0))[0]
                server.output_tokens += (step.usage or (0, 0))[1]
        if step is None:
            self.send_whole(200, raw)
        elif isinstance(step, Raw):
            self.answer_raw(request, step)
        elif isinstance(step, int):
            message = getattr(step, "message", "Refused by the script")
            error = {"type": "api_error", "code": step, "message": message}
            self.send_whole(int(step), json.dumps({"type": "error", "error": error, "message": message}).encode())
        else:
            self.answer(request, step)

    def answer(self, request, reply):
        server = self.server
        server.think()
        body, chunks = rendered(request, reply, server.edit)
        server.bodies.append(body)
        try:
            if request.is_streamed:
                self.send_stream(request, chunks[: reply.hang_after], is_whole=reply.hang_after is None)
            elif reply.hang_after is None:
                self.send_whole(200, json.dumps(body).encode())
            if reply.hang_after is None:
                return
            server.hanging.set()
            self.rfile.read(1)
        except ConnectionError:
            pass
        self.close_connection = True
        server.client_left.set()

    def answer_raw(self, request, raw):
        with suppress(ConnectionError):
            if raw.chunks:
                self.send_stream(request, [chunk.encode() for chunk in raw.chunks], is_whole=not raw.hangs)
            elif not raw.hangs:
                self.send_whole(200, json.dumps(raw.body).encode())
            if raw.hangs:
                self.server.hanging.set()
                self.rfile.read(1)
        if raw.hangs:
            self.close_connection = True
            self.server.client_left.set()

    def begin(self, status, content_type, **headers):
        self.send_response(status)
        headers |= {"Content-Type": content_type, "Retry-After-Ms": "1"}
        for name, value in (headers | ({"Content-Encoding": "gzip"} if self.server.gzip else {})).items():
            self.send_header(name, value)
        self.end_headers()

    def send_whole(self, status, content):
        packer = zlib.compressobj(wbits=31)
        content = packer.compress(content) + packer.flush() if self.server.gzip else content
        self.begin(status, "application/json", **{"Content-Length": str(len(content))})
        self.wfile.write(content)

    def send_stream(self, request, chunks, *, is_whole):
        kind = "application/vnd.amazon.eventstream" if "/model/" in request.path else "text/event-stream"
        self.begin(200, kind, **{"Transfer-Encoding": "chunked"})
        chunks = [b"".join(chunks)] if self.server.burst else chunks
        if self.server.gzip:
            packer = zlib.compressobj(wbits=31)
            chunks = [packer.compress(chunk) + packer.flush(zlib.Z_SYNC_FLUSH) for chunk in chunks]
            chunks += [packer.flush()] * is_whole
        for chunk in chunks + [b""] * is_whole:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            if self.server.drip:
                time.sleep(self.server.drip)


def rendered(request, reply, edit=lambda sent: sent):
    """A reply as (the plain body, the bytes of each event of a stream)."""
    in_path = unquote(request.path).rpartition("/model" if "/model/" in request.path else "/models")[2]
    model = reply.model or request.body.get("model") or in_path.split("/")[1].removesuffix(":generateContent")
    render = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "gemini": _gemini, "bedrock": _bedrock}
    body, events = render[request.api](reply, request.number, model.removesuffix(":streamGenerateContent"))
    body, events = edit(body), [event if event == "[DONE]" else edit(event) for event in events]
    if request.api == "chat":
        asked = (request.body.get("stream_options") or {}).get("include_usage")
        events = [event for event in events if asked or "usage" not in event]
        events = [
            event if event == "[DONE]" or not asked else {**event, "usage": event.get("usage")} for event in events
        ]
    if request.api == "bedrock":
        return body, [_aws_frame(*item) for event in events for item in event.items()]
    if "/model/" in request.path:
        return body, [_aws_frame("chunk", {"bytes": base64.b64encode(json.dumps(e).encode()).decode()}) for e in events]
    frames = [_frame(event).encode() for event in events]
    return body, [frame.replace(b"\n", b"\r\n") for frame in frames] if request.api == "gemini" else frames


def _gemini(reply, number, model):
    """Its tool calls have no ids."""
    whole, pieces = [], []
    for block in reply.blocks:
        if block["kind"] == "call":
            whole.append({"functionCall": {"name": block["name"], "args": block["input"]}})
            pieces.append(whole[-1])
        elif block["kind"] != "search":
            mark = {"thought": True} if block["kind"] == "think" else {}
            whole.append({"text": block["text"], **mark})
            pieces += [{"text": half, **mark} for half in _halves(block["text"])]

    def event(parts, is_last):
        ending = {"finishReason": "MAX_TOKENS" if reply.is_at_limit else "STOP"} if is_last else {}
        candidate = {"content": {"role": "model", "parts": parts}, **ending}
        sent = {"candidates": [candidate], "modelVersion": model, "responseId": f"reply_{number}"}
        if reply.usage:
            output = reply.usage[1] * is_last
            counts = {"promptTokenCount": reply.usage[0], "totalTokenCount": reply.usage[0] + output}
            sent["usageMetadata"] = counts | ({"candidatesTokenCount": output} if is_last else {})
        return sent

    return event(whole, True), [event([piece], piece is pieces[-1]) for piece in pieces]


def _bedrock(reply, number, model):
    content, events = [], [{"messageStart": {"role": "assistant"}}]
    for index, block in enumerate(block for block in reply.blocks if block["kind"] != "search"):
        at = {"contentBlockIndex": index}
        if block["kind"] == "call":
            head = {"toolUseId": f"tooluse_{number}_{index}", "name": block["name"]}
            content.append({"toolUse": {**head, "input": block["input"]}})
            events.append({"contentBlockStart": {**at, "start": {"toolUse": head}}})
            deltas = [{"toolUse": {"input": half}} for half in _halves(_arguments(block))]
        elif block["kind"] == "think":
            content.append({"reasoningContent": {"reasoningText": {"text": block["text"], "signature": "signed"}}})
            deltas = [{"reasoningContent": {"text": half}} for half in _halves(block["text"])]
        else:
            content.append({"text": block["text"]})
            deltas = [{"text": half} for half in _halves(block["text"])]
        events += [*({"contentBlockDelta": {**at, "delta": delta}} for delta in deltas), {"contentBlockStop": at}]
    ending = {"stopReason": "tool_use" if any("toolUse" in block for block in content) else "end_turn"}
    ending = {"stopReason": "max_tokens"} if reply.is_at_limit else ending
    counts = {"metrics": {"latencyMs": 1}}
    if reply.usage:
        counts["usage"] = {
            "inputTokens": reply.usage[0],
            "outputTokens": reply.usage[1],
            "totalTokens": sum(reply.usage),
        }
    events += [{"messageStop": ending}, {"metadata": counts}]
    return {"output": {"message": {"role": "assistant", "content": content}}, **ending, **counts}, events


def _aws_frame(kind, payload):
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        struct.pack(f"!B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    frame = struct.pack("!II", len(headers) + len(body) + 16, len(headers))
    frame += struct.pack("!I", binascii.crc32(frame)) + headers + body
    return frame + struct.pack("!I", binascii.crc32(frame))
