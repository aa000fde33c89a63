"""The overhead of a call in a block, and of a step in each framework, as a ratio to a release's. Usage: COMMIT

Each side has a process of its own, and they take turns, so that both meet the same load on the machine.
"""

import asyncio
import gc
import os
import subprocess
import sys
import tempfile

from . import frameworks, http_calls

BLOCK = "a call in a block"
ROUNDS = 31
TARGET = 0.6


async def without_and_with_a_policy(name):
    if name == BLOCK:
        with http_calls.sw.stop_when(http_calls.policy()):
            bare, added = http_calls.added(http_calls.BODY, http_calls.Reply("It is raining."), 13)
        return bare, bare + added
    (kind,) = (kind for kind in frameworks.installed() if kind.__name__ == name)
    return [
        await frameworks.seconds_per_step(kind, make, None) for make in (lambda: frameworks.EMPTY, frameworks.policy)
    ]


async def serve():
    frameworks.installed()
    gc.freeze()
    for name in sys.stdin:
        print(*await without_and_with_a_policy(name.strip()), flush=True)


def start(source):
    command, pipes = [sys.executable, "-m", __spec__.name], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": source}, text=True, **pipes)


def measure(side, name):
    print(name, file=side.stdin, flush=True)
    return list(map(float, side.stdout.readline().split()))


def overhead(rounds):
    """Give the microseconds between the quickest round with a policy and the quickest without."""
    without, with_policy = map(min, zip(*rounds, strict=True))
    return (with_policy - without) * 1e6


def compare(release):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", release, "src"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        with start(f"{folder}/src") as released, start("src") as current:
            for name in (BLOCK, *frameworks.DRIVERS):
                rounds = [(measure(released, name), measure(current, name)) for _ in range(ROUNDS)]
                then, now = map(overhead, zip(*rounds, strict=True))
                print(f"{name}: {now:.0f} µs against {then:.0f} µs, {now / then:.2f} (target {TARGET})")


if __name__ == "__main__":
    compare(sys.argv[1]) if sys.argv[1:] else asyncio.run(serve())
