"""Real redis-servers, alone on a Unix socket or as a cluster on loopback, and other processes that use them."""

import asyncio
import contextlib
import itertools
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
    port = 0

    def __init__(self, *, durable=True):
        self.folder = tempfile.mkdtemp(prefix="redis")  # pytest's folders are too long for a socket
        self.socket = f"{self.folder}/socket"
        self.url = f"unix://:{PASSWORD}@{self.socket}"
        self.options = ["--appendonly", "yes" if durable else "no", "--appendfsync", "no", "--save", ""]

    def start(self):
        where = ["--port", str(self.port), "--unixsocket", self.socket, "--dir", self.folder, "--requirepass", PASSWORD]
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


class ClusterNode(RedisServer):
    def __init__(self, port, bus_port):
        super().__init__()
        self.port, self.bus_port = port, bus_port
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{port}"
        self.options += ["--bind", "127.0.0.1", "--cluster-enabled", "yes", "--cluster-port", str(bus_port)]
        self.options += ["--masterauth", PASSWORD, "--repl-diskless-sync-delay", "0"]
        # So that a node that is down takes only its own slots with it.
        self.options += ["--cluster-require-full-coverage", "no"]

    def ask(self, *command):
        """Past any routing."""
        import redis

        with redis.Redis(unix_socket_path=self.socket, password=PASSWORD, decode_responses=True, protocol=2) as admin:
            admin.response_callbacks.clear()
            return admin.execute_command(*command)

    @property
    def id(self):
        return self.ask("CLUSTER", "MYID")


class Cluster(contextlib.ExitStack):
    """Three primaries, each with a third of the slots."""

    def __enter__(self):
        try:
            self.nodes = [self._new_node() for _ in range(3)]
            self.url = self.nodes[0].url
            for index, node in enumerate(self.nodes):
                node.ask("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
                node.ask("CLUSTER", "ADDSLOTSRANGE", 16384 * index // 3, 16384 * (index + 1) // 3 - 1)
            for node, other in itertools.combinations(self.nodes, 2):
                node.ask("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
            self.wait_until_whole()
        except BaseException:
            self.close()
            raise
        return self

    def _new_node(self):
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = one.getsockname()[1], other.getsockname()[1]
        return self.enter_context(ClusterNode(*ports))

    def wait_until_whole(self):
        whole = {"cluster_state:ok", "cluster_slots_ok:16384"}
        _wait_until(lambda: all(whole <= set(node.ask("CLUSTER", "INFO").split()) for node in self.nodes))

    def add_replica(self, primary):
        replica = self._new_node()
        for node in self.nodes:
            replica.ask("CLUSTER", "MEET", "127.0.0.1", node.port, node.bus_port)
        _wait_until(lambda: all(node.id in replica.ask("CLUSTER", "NODES") for node in self.nodes))
        replica.ask("CLUSTER", "REPLICATE", primary.id)
        _wait_until(lambda: "master_link_status:up" in replica.ask("INFO", "replication"))
        _wait_until(lambda: all(replica.id in node.ask("CLUSTER", "NODES") for node in self.nodes))
        return replica


class Migration:
    """The steps by which `redis-cli --cluster reshard` moves the slot of `name`."""

    def __init__(self, cluster, name, source, target):
        self.cluster, self.source, self.target = cluster, source, target
        self.slot = source.ask("CLUSTER", "KEYSLOT", name)
        target.ask("CLUSTER", "SETSLOT", self.slot, "IMPORTING", source.id)
        source.ask("CLUSTER", "SETSLOT", self.slot, "MIGRATING", target.id)

    def move_keys(self):
        if keys := self.source.ask("CLUSTER", "GETKEYSINSLOT", self.slot, 10**6):
            self.source.ask("MIGRATE", "127.0.0.1", self.target.port, "", 0, 30_000, "AUTH", PASSWORD, "KEYS", *keys)

    def finish(self):
        self.move_keys()
        for node in dict.fromkeys([self.target, self.source, *self.cluster.nodes]):
            node.ask("CLUSTER", "SETSLOT", self.slot, "NODE", self.target.id)


def _wait_until(is_true):
    for _ in range(3000):
        if is_true():
            return
        time.sleep(0.02)
    raise TimeoutError("the cluster did not settle")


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
