"""What `stop_when` adds to a request, beside the same request through the unpatched method in the same process."""

import json
import statistics
import time

import httpx

import stopwhen as sw
from support.server import Reply, Request, rendered

URL = "http://127.0.0.1/v1/chat/completions"
BODY = {"model": "gpt-4o", "messages": [{"role": "user", "content": "What is the weather in Paris?"}]}
CHUNKS = 2000


class Chunks(httpx.SyncByteStream):
    def __init__(self, chunks):
        self.chunks = chunks

    def __iter__(self):
        return iter(self.chunks)


def policy():
    return sw.MaxMessageTermination(10**9) | sw.TokenUsageTermination(10**12) | sw.TimeoutTermination(600)


class Watching(sw.TerminationCondition):
    def check_chunk(self, chunk):
        return None


def added(body, reply, calls):
    """(seconds without us, seconds added) for each call. The transport is in memory, so that only our work differs."""
    asked = {**body, "stream_options": {"include_usage": True}}
    whole, events = rendered(Request("chat", URL, {}, b"", asked, 0), reply)
    chunks = events if body.get("stream") else [json.dumps(whole).encode()]
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, stream=Chunks(chunks))))
    request, patched = client.build_request("POST", URL, json=body), httpx.Client._send_single_request

    def seconds(send):
        start = time.perf_counter()
        for _ in range(calls):
            send(client, request).read()
        return (time.perf_counter() - start) / calls

    rounds = [(seconds(patched.__wrapped__), seconds(patched)) for _ in range(21)]
    return statistics.median(bare for bare, _ in rounds), statistics.median(ours - bare for bare, ours in rounds)


def show(what, figures, per=1):
    bare, extra = (figure * 1e6 / per for figure in figures)
    print(f"{what}: {extra:+.1f} µs on httpx's own {bare:.1f} µs, {1 + extra / bare:.2f}x")


def main():
    small, long = Reply("It is raining."), Reply(*[f"word {number} " for number in range(CHUNKS // 2)])
    with sw.stop_when(policy()):
        show("a small call inside a block", added(BODY, small, 200))
        asking = {**BODY, "stream": True, "stream_options": {"include_usage": True}}
        show("a chunk", added(asking, long, 1), CHUNKS)
        show("a chunk of a stream whose usage we hide", added({**BODY, "stream": True}, long, 1), CHUNKS)
    patient = sw.LoopTermination(30)  # each round sends the same request, which is a loop
    for watcher in (Watching(), patient, sw.IdleTermination(600)):
        with sw.stop_when(policy() | watcher):
            show(f"a chunk, also for {watcher!r}", added(asking, long, 1), CHUNKS)
    with sw.stop_when(sw.TokenUsageTermination(10**12, hard=True)):
        show("a small call under a hard cap", added(BODY, small, 200))
    show("a request outside a block", added(BODY, small, 1000))


if __name__ == "__main__":
    main()
