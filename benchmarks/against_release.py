"""The overhead of a call in a block, and of a step in each framework, as a ratio to a release's. Usage: COMMIT

Each side has a process of its own, and they take turns, so that both meet the same load on the machine.
"""

import asyncio
import cProfile
import gc
import os
import pstats
import statistics
import subprocess
import sys
import tempfile

from . import frameworks, http_calls

BLOCK = "a call in a block"
ROUNDS = 21
TARGET = 0.6


async def counted(work):
    """Give the seconds that `work` reports, and the Python calls that it makes, which no load changes."""
    seconds, profile = await work(), cProfile.Profile()
    with profile:
        await work()
    return seconds, pstats.Stats(profile).total_calls


async def overhead(name):
    if name == BLOCK:
        with http_calls.sw.stop_when(http_calls.policy()):
            return [http_calls.added(http_calls.BODY, http_calls.Reply("It is raining."), 13)[1]]
    (kind,) = (kind for kind in frameworks.installed() if kind.__name__ == name)
    empty = await counted(lambda: frameworks.seconds_per_step(kind, lambda: frameworks.EMPTY, None))
    ours = await counted(lambda: frameworks.seconds_per_step(kind, frameworks.policy, None))
    return ours[0] - empty[0], (ours[1] - empty[1]) / frameworks.STEPS


async def serve():
    frameworks.installed()
    gc.freeze()
    for name in sys.stdin:
        print(*await overhead(name.strip()), flush=True)


def start(source):
    command, pipes = [sys.executable, "-m", __spec__.name], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": source}, text=True, **pipes)


def measure(side, name):
    print(name, file=side.stdin, flush=True)
    return list(map(float, side.stdout.readline().split()))


def compare(release):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", release, "src"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        with start(f"{folder}/src") as released, start("src") as current:
            for name in (BLOCK, *frameworks.DRIVERS):
                rounds = [(measure(released, name), measure(current, name)) for _ in range(ROUNDS)]
                then, now = (
                    list(map(statistics.median, zip(*side, strict=True))) for side in zip(*rounds, strict=True)
                )
                calls = f", and {now[1] / then[1]:.2f} of its Python calls" if now[1:] else ""
                print(f"{name}: {now[0] * 1e6:.0f} µs, {now[0] / then[0]:.2f} of its time (target {TARGET}){calls}")


if __name__ == "__main__":
    compare(sys.argv[1]) if sys.argv[1:] else asyncio.run(serve())
