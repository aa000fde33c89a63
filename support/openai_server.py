"""A loopback server that speaks OpenAI's chat completions API from a script."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 60, "completion_tokens": 40, "total_tokens": 100}


class OpenAIServer(ThreadingHTTPServer):
    """Steps are text, {"tool": name} or "HANG". The last one repeats. A streamed "HANG" sends one chunk first.

    `refuse(request)` may give an error status. `attempts` has the refused requests too.
    """

    def __init__(self, *steps, refuse=lambda request: None, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.refuse, self.attempts = refuse, []
        self.steps, self.requests, self.rejected = steps, [], 0
        self.hanging, self.client_left = threading.Event(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    timeout = 60

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.attempts.append(request)
        if status := self.server.refuse(request):
            fields = f", with {list(request)}" if status in (400, 422) else ""
            return self.send_json(
                status, {"error": {"message": f"refused attempt {len(self.server.attempts)}{fields}"}}
            )
        if fault := self.fault_in(request):
            self.server.rejected += 1
            return self.send_json(400, {"error": {"message": fault}})
        number = len(self.server.requests)
        self.server.requests.append(request)
        step = self.server.steps[min(number, len(self.server.steps) - 1)]
        return self.answer(request, step, number)

    def fault_in(self, request):
        waiting = set()
        for message in request["messages"]:
            if message["role"] == "tool":
                if message["tool_call_id"] not in waiting:
                    return "a tool message must answer a preceding 'tool_calls'"
                waiting.remove(message["tool_call_id"])
            elif waiting:
                break
            else:
                waiting = {call["id"] for call in message.get("tool_calls") or []}
        return "'tool_calls' must be followed by tool messages" if waiting else None

    def answer(self, request, step, number):
        message, finish = {"role": "assistant", "content": step}, "stop"
        if isinstance(step, dict):
            function = {"name": step["tool"], "arguments": "{}"}
            call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
            message, finish = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
        envelope = {"id": f"reply_{number}", "created": 0, "model": request["model"]}
        if request.get("stream"):
            return self.stream(request, {**envelope, "object": "chat.completion.chunk"}, message, finish)
        if step == "HANG":
            return self.hang()
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        return self.send_json(200, {**envelope, "object": "chat.completion", "choices": choices, "usage": USAGE})

    def stream(self, request, envelope, message, finish):
        def send(**fields):
            self.wfile.write(f"data: {json.dumps({**envelope, **fields})}\n\n".encode())

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        send(choices=[{"index": 0, "delta": message}])
        if message.get("content") == "HANG":
            return self.hang()
        send(choices=[{"index": 0, "delta": {}, "finish_reason": finish}])
        if request.get("stream_options", {}).get("include_usage"):
            send(choices=[], usage=USAGE)
        return self.wfile.write(b"data: [DONE]\n\n")

    def hang(self):
        self.server.hanging.set()
        with contextlib.suppress(ConnectionResetError):  # it left without reading what was sent
            if self.rfile.read(1):
                return
        self.server.client_left.set()

    def send_json(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
