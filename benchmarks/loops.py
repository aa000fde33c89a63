"""LoopTermination on public agent runs, beside other rules, and its speed."""

import asyncio
import json
import lzma
import random
import sys
import time
from collections import Counter
from pathlib import Path

from stopwhen import LoopTermination, TerminationCondition
from stopwhen.messages import FunctionCall, FunctionExecutionResult, TextMessage
from stopwhen.messages import ToolCallExecutionEvent as Results
from stopwhen.messages import ToolCallRequestEvent as Request
from stopwhen.testing import replay

TRANSCRIPTS = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared" / "transcripts")
SINGLE_AGENT_FILES = ["mini_swe", "super_bench", "intercode", "webshop", "react_qa"]
TEAM_FILES = ["negotiation", "chatdev", "mint_team", "repair_agent"]


class ThreeExactRepeats(TerminationCondition):
    """One source sends the same text, or the same tool call, for the third time in a run."""

    def __init__(self):
        self.seen = Counter()

    def check(self, messages):
        for message in messages:
            if isinstance(message, Request):
                self.seen[message.source, str([(call.name, call.arguments) for call in message.content])] += 1
            elif isinstance(message, TextMessage):
                self.seen[message.source, message.content] += 1
        return "three repeats" if max(self.seen.values(), default=0) >= 3 else None

    def reset(self):
        self.seen.clear()


class DetectLoopsRules(TerminationCondition):
    """The default rules that Pydantic AI Harness publishes. They are rules for tools, so chat has to be read for them:
    the coder's last fenced block is the call, and the executor's message its result."""

    def __init__(self):
        self.calls, self.results = [], []

    def check(self, messages):
        for message in messages:
            if isinstance(message, Request):
                self.calls += [(call.name, call.arguments) for call in message.content]
            elif isinstance(message, Results):
                self.results += [result.content for result in message.content]
            elif message.source == "coder":
                self.calls.append(message.content.rpartition("```sh\n")[2])
            elif message.source == "executor":
                self.results.append(message.content)
        calls, steps = self.calls[-10:], list(zip(self.calls, self.results, strict=False))[-3:]
        if calls and calls.count(calls[-1]) >= 5:
            return "the same call 5 times in 10"
        if len(steps) == 3 and len(set(steps)) == 1:
            return "the same result 3 times"
        return "A-B three times over" if len(set(calls[-2:])) == 2 and calls[-6:] == calls[-2:] * 3 else None

    def reset(self):
        self.calls, self.results = [], []


def read(name):
    with (lzma.open if name.endswith(".xz") else open)(TRANSCRIPTS / name, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def steps_of(run):
    """(thought, call, result), without the last step: a stop there would save nothing and lose nothing."""
    steps, thought, call = [], "", None
    for message in run["messages"]:
        if message["type"] == "ThoughtEvent":
            thought = message["content"]
        elif message["type"] == "ToolCallRequestEvent":
            call = FunctionCall(**message["content"][0])
        elif message["type"] == "ToolCallExecutionEvent":
            steps.append((thought, call, FunctionExecutionResult(**message["content"][0])))
            thought = ""
    return steps[:-1]


def as_tool_events(thought, call, result):
    events = [Request(source="assistant", content=[call]), Results(source="assistant", content=[result])]
    return [[*events, TextMessage(source="assistant", content=thought)]]


def as_chat(thought, call, result):
    request = f"{thought}\n```sh\n{json.loads(call.arguments)['input']}\n```"
    return [[TextMessage(source="coder", content=request)], [TextMessage(source="executor", content=result.content)]]


async def stops(condition, run, shape):
    await condition.reset()
    await condition([TextMessage(source="user", content=run["messages"][0]["content"])])
    for step in steps_of(run):
        for batch in shape(*step):
            if await condition(batch):
                return True
    return False


async def single_agents():
    runs = [run for name in SINGLE_AGENT_FILES for run in read(f"{name}.jsonl.xz")]
    good = [run for run in runs if run["succeeded"]]
    stuck = [run for run in runs if run["limit_hit"] and not run["succeeded"]]
    for condition in (LoopTermination(), DetectLoopsRules()):
        for shape in (as_tool_events, as_chat):
            wrong, right = [sum([await stops(condition, run, shape) for run in group]) for group in (good, stuck)]
            print(
                f"{condition!r}, {shape.__name__}: stops {wrong} of {len(good)} successful runs, "
                f"and {right} of {len(stuck)} that ran into their limit"
            )


def conversations():
    magentic, tau = read("magentic_one.jsonl"), read("tau_bench.jsonl")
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


def teams():
    """Replay each run without its last message, since a stop there would lose nothing."""
    for name in TEAM_FILES:
        runs = read(f"{name}.jsonl.xz")
        for label, succeeded in (("succeeded", True), ("failed", False)):
            group = [run["messages"][:-1] for run in runs if run["succeeded"] == succeeded]
            stopped = sum(replay(LoopTermination(), messages).stopped for messages in group)
            print(f"LoopTermination(), {name}, {label}: stops {stopped} of {len(group)}")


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
    numbers = ",".join(repr(rng.random()) for _ in range(520_000))
    for megabytes in (10, 100):
        text = numbers * (megabytes // 10)
        result = FunctionExecutionResult(call_id="1", name="read", content=text)
        for message in (TextMessage(source="a", content=text), Results(source="a", content=[result])):
            start = time.perf_counter()
            await loop.fresh()([message])
            print(f"LoopTermination, {megabytes} MB in a {message.type}: {(time.perf_counter() - start) * 1000:.0f} ms")


if __name__ == "__main__":
    if TRANSCRIPTS.is_dir():
        asyncio.run(single_agents())
        conversations()
        teams()
    else:
        print("Accuracy is not measured: pass the folder with the public runs.")
    asyncio.run(speed())
