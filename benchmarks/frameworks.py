"""The overhead of a policy per model step in each framework, with an instant model. Arguments pick drivers by name."""

import asyncio
import os
import statistics
import sys
import time

import stopwhen as sw

os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
from support.drivers import Call, Model, installed

STEPS = 20


async def ping() -> str:
    """Answer at once."""
    return "pong"


def policy():
    return (
        sw.MaxMessageTermination(10**6)
        | sw.KeywordTermination("DONE")
        | sw.TokenUsageTermination(10**9)
        | sw.TimeoutTermination(600)
    )


async def seconds_per_step(kind, make_policy, earlier_steps):
    model = Model(
        *([Call("ping")] * earlier_steps + ["end"]) * bool(earlier_steps), *[Call("ping")] * (STEPS - 1), "end"
    )
    driver = kind(make_policy(), model, [ping])
    history = await driver.run("earlier", "plain") if earlier_steps else None
    start = time.perf_counter()
    await driver.run("go", "plain", history)
    return (time.perf_counter() - start) / STEPS


async def main():
    for kind in installed():
        if kind.__name__ in ("OwnLoop", "SupervisedAutoGen") or kind.__name__ not in (sys.argv[1:] or [kind.__name__]):
            continue
        for earlier_steps, rounds in ((0, 41), (100, 11)):
            pairs = [
                [await seconds_per_step(kind, make, earlier_steps) for make in (lambda: None, policy)]
                for _ in range(rounds)
            ]
            bare = statistics.median(pair[0] for pair in pairs)
            extra = statistics.median(pair[1] - pair[0] for pair in pairs)
            print(
                f"{kind.__name__}, {earlier_steps} earlier steps: {bare * 1e6:.0f} µs a step without a policy, "
                f"{extra * 1e6:+.0f} µs ({extra / bare:+.1%}) with it"
            )


if __name__ == "__main__":
    asyncio.run(main())
