"""LoopTermination on public agent runs, beside "three exact repeats", and its speed."""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path

from stopwhen import LoopTermination, TerminationCondition
from stopwhen.messages import TextMessage, ToolCallRequestEvent
from stopwhen.testing import replay

TRANSCRIPTS = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared" / "transcripts")


class ThreeExactRepeats(TerminationCondition):
    """One source sends the same text, or the same tool call, for the third time in a run."""

    def __init__(self):
        self.seen = Counter()

    def check(self, messages):
        for message in messages:
            if isinstance(message, ToolCallRequestEvent):
                self.seen[message.source, str([(call.name, call.arguments) for call in message.content])] += 1
            elif isinstance(message, TextMessage):
                self.seen[message.source, message.content] += 1
        return "three repeats" if max(self.seen.values(), default=0) >= 3 else None

    def reset(self):
        self.seen.clear()


def accuracy():
    if not TRANSCRIPTS.is_dir():
        print("Accuracy is not measured: pass the folder with magentic_one.jsonl and tau_bench.jsonl.")
        return
    magentic, tau = (
        [json.loads(line) for line in (TRANSCRIPTS / name).read_text(encoding="utf-8").split("\n") if line]
        for name in ("magentic_one.jsonl", "tau_bench.jsonl")
    )
    groups = {
        "Magentic-One, looped": [run for run in magentic if run["looped"]],
        "Magentic-One, other": [run for run in magentic if not run["looped"]],
        "tau-bench, succeeded": [run for run in tau if run["succeeded"]],
        "tau-bench, failed": [run for run in tau if not run["succeeded"]],
    }
    for condition in (LoopTermination(), ThreeExactRepeats()):
        for name, runs in groups.items():
            results = [replay(condition, run) for run in runs]
            saved = sum(result.messages_saved for result in results) / sum(len(run["messages"]) for run in runs)
            stopped = sum(result.stopped for result in results)
            print(f"{condition!r}, {name}: stops {stopped} of {len(runs)}, saves {saved:.0%} of messages")


async def speed():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(50_000)]
    loop = LoopTermination()
    for block in range(1, 21):
        texts = [" ".join(rng.choices(words, k=200))[:1024] for _ in range(1000)]
        batches = [[TextMessage(content=text, source="ab"[index % 2])] for index, text in enumerate(texts)]
        start = time.perf_counter()
        for batch in batches:
            await loop(batch)
        if block in (1, 20):
            print(f"LoopTermination, up to message {block * 1000:,}: {time.perf_counter() - start:.2f} ms per kB")


if __name__ == "__main__":
    accuracy()
    asyncio.run(speed())
