"""The overhead of a policy per model step in each framework, with an instant model. Arguments pick drivers by name."""

import asyncio
import gc
import os
import statistics
import sys
import time

import stopwhen as sw

os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
from support.drivers import EMPTY, Call, Model, installed

STEPS = 20
DRIVERS = ["OpenAIAgents", "PydanticAI", "LangGraph", "LangChain", "AgentFramework"]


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


async def seconds_per_step(kind, make_policy, history):
    """Processor time, which a busy machine disturbs least."""
    model = Model(*[Call("ping")] * (STEPS - 1), "end")
    driver = kind(make_policy(), model, [ping])
    after = history and await history(driver)
    gc.collect()  # or a full collection lands on one side
    start = time.process_time()
    await driver.run("go", "plain", after)
    return (time.process_time() - start) / STEPS


def earlier(messages):
    return (lambda driver: driver.with_history(messages)) if messages else None


async def main():
    for kind in installed():
        if kind.__name__ not in (sys.argv[1:] or DRIVERS):
            continue
        gc.freeze()  # so that a collection skips all that was imported
        for messages, rounds in ((0, 31), (1000, 15)):
            sides = (lambda: None, lambda: EMPTY, policy)
            times = [[await seconds_per_step(kind, make, earlier(messages)) for make in sides] for _ in range(rounds)]
            bare = statistics.median(none for none, _, _ in times)
            empty = statistics.median(empty - none for none, empty, _ in times)
            ours = statistics.median(ours - empty for _, empty, ours in times)
            print(
                f"{kind.__name__}, {messages} earlier messages: {bare * 1e6:.0f} µs a step, {empty * 1e6:+.0f} µs with "
                f"hooks that do nothing, and {ours * 1e6:+.0f} µs more with a policy"
            )


if __name__ == "__main__":
    asyncio.run(main())
