"""The server: it takes each request to the script, counts, and sends the answer."""

import concurrent.futures
import json
import select
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ._formats import rendered
from ._meter import Meter
from ._replies import Raw, Rejection, Reply
from ._requests import Request, api_at
from ._rules import Rules


class Server(ThreadingHTTPServer):
    """A step is a `Reply`, one block, a status, or a function that gives one for the `Request`. The last repeats.

    A function may also give a future of a `Reply` or a status, which is cancelled if the client leaves first.
    `requests` has all requests, `served` those that were billed, and `rejected` what its rules found wrong.
    Each call takes `seconds`, and `drip` is the seconds between a stream's events. A `burst` sends them as one.
    `edit(body_or_event)` may change what is sent. Any other path is echoed, or answered by `other(request)`.
    """

    request_queue_size = 256
    block_on_close = False

    def __init__(
        self,
        *script,
        rules=None,
        meter=None,
        keep_alive=True,
        gzip=False,
        seconds=0,
        drip=0,
        burst=False,
        edit=lambda sent: sent,
        other=None,
    ):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.rules, self.meter, self.edit, self.other = script, rules, meter, edit, other
        self.keep_alive, self.gzip, self.seconds, self.drip, self.burst = keep_alive, gzip, seconds, drip, burst
        self.requests, self.served, self.rejected, self.bodies = [], [], [], []
        self.input_tokens = self.output_tokens = self.connections = 0
        #: The calls that it is thinking about, and the most that there have been.
        self.at_once = self.most_at_once = 0
        self.hanging, self.client_left, self.lock = threading.Event(), threading.Event(), threading.Lock()
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"

    @classmethod
    def strict(cls, *script, **options):
        """Answers 400 to a history that is not whole. It closes each connection, so a test need not close clients."""
        return cls(*script, rules=Rules(), **{"keep_alive": False, "burst": True} | options)

    @classmethod
    def metered(cls, *script, size=4, maximum=16384, **options):
        """Bills by what it is sent, and keeps to output limits. See `Meter`."""
        return cls(*script, meter=Meter(size, maximum), **options)

    @property
    def calls(self):
        return len(self.served)

    @property
    def accepted(self):
        """The body of each request that was served."""
        return [request.body for request in self.served]

    @property
    def tokens(self):
        return self.input_tokens + self.output_tokens

    def step_for(self, request):
        if self.rules and (faults := self.rules.faults_in(request)):
            self.rejected += faults
            return Rejection(faults[0])
        if self.meter and (rejection := self.meter.rejection_of(request)):
            return rejection
        step = self.script[min(request.number, len(self.script) - 1)]
        step = step(request) if callable(step) else step
        if isinstance(step, int | concurrent.futures.Future):
            return step
        reply = step if isinstance(step, Reply) else Reply(step)
        return self.meter.billed(request, reply) if self.meter else reply

    def think(self):
        """Before each answer."""
        if self.seconds:
            time.sleep(self.seconds)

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
        api, headers = api_at(path), {name.lower(): value for name, value in self.headers.items()}
        body = json.loads(raw) if api or (server.other and raw) else {}
        with server.lock:
            request = Request(api, path, headers, raw, body, server.calls)
            server.requests.append(request)
            step = server.step_for(request) if api else server.other and server.other(request)
            if not isinstance(step, int | None):
                server.served.append(request)
            self.charge(step)
        if isinstance(step, concurrent.futures.Future):
            if not self.wait_for(step):
                self.close_connection = True
                return
            with server.lock:
                self.charge(step := step.result())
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

    def do_GET(self):
        if self.server.other:
            self.do_POST()
        else:
            self.send_error(501)

    def charge(self, step):
        if isinstance(step, Reply) and step.usage:
            self.server.input_tokens += step.usage[0] or 0
            self.server.output_tokens += step.usage[1] or 0

    def wait_for(self, future):
        """Give whether it has a result while the client is still there."""
        while not concurrent.futures.wait([future], 0.005).done and not future.cancelled():
            if select.select([self.connection], [], [], 0)[0]:
                with suppress(RuntimeError):  # the loop that it runs on has closed
                    future.cancel()
                return False
        return not future.cancelled()

    def think(self):
        server = self.server
        with server.lock:
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
        server.think()
        with server.lock:
            server.at_once -= 1

    def answer(self, request, reply):
        server = self.server
        self.think()
        body, chunks = rendered(request, reply, server.edit)
        server.bodies.append(body)
        if server.rules:
            server.rules.remember(request, body, is_whole=reply.hang_after is None or reply.hang_after >= len(chunks))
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
        if self.server.gzip:
            headers["Content-Encoding"] = "gzip"
        if not self.server.keep_alive:
            headers["Connection"] = "close"
        for name, value in headers.items():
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
        chunks = [b"".join(chunks)] if self.server.burst and chunks else chunks
        if self.server.gzip:
            packer = zlib.compressobj(wbits=31)
            chunks = [packer.compress(chunk) + packer.flush(zlib.Z_SYNC_FLUSH) for chunk in chunks]
            chunks += [packer.flush()] * is_whole
        for chunk in chunks + [b""] * is_whole:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            if self.server.drip:
                time.sleep(self.server.drip)
