"""One check of a 1 kB message beside AutoGen's, and memory over a million messages."""

import asyncio
import gc
import time
import tracemalloc

from autogen_agentchat import conditions as autogen

from stopwhen import conditions as stopwhen
from stopwhen.messages import RequestUsage, TextMessage

TEXT = ("The quick brown fox jumps over the lazy dog. " * 23)[:1024]
BATCH = [TextMessage(content=TEXT, source="writer", models_usage=RequestUsage(60, 40))]


def or_of_three(c):
    return c.MaxMessageTermination(10**12) | c.TextMentionTermination("APPROVE") | c.TokenUsageTermination(10**15)


def or_of_eight(c):
    return (
        or_of_three(c)
        | c.TimeoutTermination(10**6)
        | c.HandoffTermination("user")
        | c.SourceMatchTermination(["critic"])
        | c.ExternalTermination()
        | c.StopMessageTermination()
    )


async def seconds_per_check(policy, checks):
    start = time.perf_counter()
    for _ in range(checks):
        await policy(BATCH)
    return (time.perf_counter() - start) / checks


async def main():
    for build, target in ((or_of_three, 20), (or_of_eight, 40)):
        theirs, ours = build(autogen), build(stopwhen)
        rounds = [(await seconds_per_check(theirs, 500), await seconds_per_check(ours, 20_000)) for _ in range(9)]
        slow, fast = (sorted(times)[len(times) // 2] for times in zip(*rounds, strict=True))
        print(
            f"{build.__name__}: AutoGen {slow * 1e6:.1f} µs, stopwhen {fast * 1e6:.2f} µs, "
            f"{slow / fast:.0f}x (target {target}x)"
        )

    policy = or_of_eight(stopwhen)
    tracemalloc.start()
    sizes = []
    for checks in (1_000, 999_000):
        await seconds_per_check(policy, checks)
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    print(f"memory: {sizes[1] - sizes[0]:+} bytes from message 1,000 to message 1,000,000")


if __name__ == "__main__":
    asyncio.run(main())
