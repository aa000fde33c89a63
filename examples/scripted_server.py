"""A stand-in for OpenAI's chat completions API on this machine, so that examples can use real clients with no key.

    with ScriptedServer(ToolCall("search", query="rain"), "It rains.") as server:
        client = OpenAI(base_url=server.url, api_key="unused")
        ...
    print(server.calls, server.tokens)

Each step answers one call, and the last one repeats. A step is a text, a `ToolCall`, or a function that is given the
request's JSON and returns one of those. Every call is billed 60 input and 40 output tokens.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 60, "completion_tokens": 40, "total_tokens": 100}


class ToolCall:
    def __init__(self, name, /, **arguments):
        self.function = {"name": name, "arguments": json.dumps(arguments)}


class ScriptedServer(ThreadingHTTPServer):
    """`url` is the base URL for a client. `calls` and `tokens` are what a provider would bill."""

    def __init__(self, step, *steps):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.calls = 0
        self._steps, self._lock = (step, *steps), threading.Lock()

    @property
    def tokens(self):
        return self.calls * USAGE["total_tokens"]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, request):
        """(the call's number, the message, the finish reason)"""
        with self._lock:
            number = self.calls = self.calls + 1
        step = self._steps[min(number, len(self._steps)) - 1]
        step = step(request) if callable(step) else step
        if isinstance(step, str):
            return number, {"role": "assistant", "content": step}, "stop"
        call = {"index": 0, "id": f"call_{number}", "type": "function", "function": step.function}
        return number, {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/chat/completions"):
            self.send_error(404, "Only chat completions are scripted")
            return
        number, message, reason = self.server.answer(request)
        head = {"id": f"reply_{number}", "created": 0, "model": request["model"]}
        choice = {"index": 0, "finish_reason": reason}
        if not request.get("stream"):
            whole = {**head, "object": "chat.completion", "choices": [{**choice, "message": message}], "usage": USAGE}
            self.send("application/json", json.dumps(whole))
            return
        chunks = [{"choices": [{**choice, "delta": message}]}]
        if (request.get("stream_options") or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": USAGE})
        events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
        self.send("text/event-stream", "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))

    def send(self, content_type, text):
        body = text.encode()
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
