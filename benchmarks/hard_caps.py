"""What a hard cap costs beside a soft one, and how much of it a run with `wrap_up` gets to use."""

import asyncio
import json
import statistics
import time

import httpx

import stopwhen as sw
from support.sdks import connected
from support.server import Reply, Request, Server, call, essay, rendered, until_told

URL = "http://127.0.0.1/v1/chat/completions"
SENTENCE = "The parcel left the warehouse on Tuesday and was held at the regional depot. "


def seconds_a_call(*, hard):
    """Time the calls of a conversation that has reached 2 MB, and grows by one message each time."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"{n} {SENTENCE * 26}"} for n in range(1001)]
    answer, _ = rendered(Request("chat", URL, {}, b"", {"model": "gpt-4o"}, 0), Reply("Fine."))
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=answer)))
    times = []
    with sw.stop_when(sw.TokenUsageTermination(10**12, hard=hard)):
        for step in range(21):
            messages += [{"role": "assistant", "content": "Fine."}, {"role": "user", "content": f"Go on, {step}."}]
            body = json.dumps({"model": "gpt-4o", "messages": messages})
            start = time.perf_counter()
            client.post(URL, content=body)
            times.append(time.perf_counter() - start)
    return statistics.median(times)


async def share_used(cap, sentences):
    """Run a tool loop with even steps until it is told to answer. Give its calls, and its share of the cap."""
    answer = essay(200)
    with Server.metered(until_told(call("search", query="rain"), answer)) as server:
        policy = sw.TokenUsageTermination(cap, hard=True).wrap_up()
        async with connected("chat", "async", server) as sdk, sw.stop_when(policy):
            reply = await sdk.work(SENTENCE * 20, lambda _: SENTENCE * sentences, most=500)
    assert reply.text == answer
    return server.calls, server.tokens / cap


def main():
    soft, hard = seconds_a_call(hard=False), seconds_a_call(hard=True)
    print(f"a call with 2 MB of history: soft {soft * 1e3:.1f} ms, hard {hard * 1e3:.1f} ms, {hard / soft:.2f}x")
    caps = (5000, 7000, 10_000, 14_000, 20_000, 30_000, 50_000, 100_000)
    runs = sorted(asyncio.run(share_used(cap, sentences)) for cap in caps for sentences in (2, 10, 40))
    for fewest, most in ((5, 9), (10, 500)):
        shares = [share for calls, share in runs if fewest <= calls <= most]
        spread = f"{min(shares):.0%} to {max(shares):.0%}, median {statistics.median(shares):.0%}"
        print(f"{len(shares)} runs of {fewest} to {most} calls used {spread} of their caps")


if __name__ == "__main__":
    main()
