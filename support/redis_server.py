"""A real redis-server on a Unix socket of its own, and other processes that use it."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PASSWORD = "s3cret-passw0rd"
BINARY = shutil.which("redis-server") or shutil.which("redis-server", path=ROOT / ".tools" / "redis" / "bin")


class RedisServer:
    def __init__(self, *, durable=True):
        self.folder = tempfile.mkdtemp(prefix="redis")  # pytest's folders are too long for a socket
        self.socket = f"{self.folder}/socket"
        self.url = f"unix://:{PASSWORD}@{self.socket}"
        self.options = ["--appendonly", "yes" if durable else "no", "--appendfsync", "no", "--save", ""]

    def start(self):
        where = ["--port", "0", "--unixsocket", self.socket, "--dir", self.folder, "--requirepass", PASSWORD]
        self.process = subprocess.Popen([BINARY, *where, *self.options], stdout=subprocess.DEVNULL)
        for _ in range(3000):
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(self.socket) == 0:
                    return
            time.sleep(0.005)
        raise TimeoutError("redis-server did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()
        shutil.rmtree(self.folder)

    async def in_another_process(self, body):
        """Run `body` with `client` connected, and give what it prints."""
        program = "\n".join(
            [
                "import asyncio, redis.asyncio, stopwhen as sw",
                "from stopwhen.integrations.redis import *",
                "async def main():",
                f"    client = redis.asyncio.Redis.from_url({self.url!r})",
                *(f"    {line}" for line in body.strip().splitlines()),
                "    await client.aclose()",
                "asyncio.run(main())",
            ]
        )
        environment = {**os.environ, "PYTHONWARNINGS": "error::UserWarning"}
        done = await asyncio.to_thread(
            subprocess.run, [sys.executable, "-c", program], capture_output=True, text=True, env=environment
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout


class Relay:
    """An address in front of `server`, which may be replaced. What passes takes `delay` seconds each way."""

    def __init__(self, server, delay=0):
        self.server, self.delay, self.path = server, delay, f"{server.folder}/relay"
        self.url = f"unix://:{PASSWORD}@{self.path}"
        self.round_trips = 0
        #: While these are clear, requests and answers are held.
        self.asking, self.answering = asyncio.Event(), asyncio.Event()
        self._handlers = []

    async def __aenter__(self):
        self.asking.set()
        self.answering.set()
        self._listening = await asyncio.start_unix_server(self._handle, self.path)
        return self

    async def __aexit__(self, *error):
        self._listening.close()
        self.asking.set()
        self.answering.set()
        await asyncio.gather(*self._handlers)

    async def _handle(self, reader, writer):
        self._handlers.append(asyncio.current_task())
        upstream = await asyncio.open_unix_connection(self.server.socket)
        await asyncio.gather(
            self._pipe(reader, upstream[1], self.asking), self._pipe(upstream[0], writer, self.answering)
        )

    async def _pipe(self, reader, writer, gate):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                self.round_trips += gate is self.asking and b"EVAL" in data
                await asyncio.sleep(self.delay)
                await gate.wait()
                writer.write(data)
        writer.close()
