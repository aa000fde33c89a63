"""The detector of replies that repeat themselves, on the messages of public agent runs, and its speed."""

import json
import lzma
import random
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

from stopwhen.conditions.loops._stutter import Stutter

TRANSCRIPTS = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared" / "transcripts")
TOKEN = re.compile(r" ?\w{1,6}|\s{1,8}|\W{1,2}")
#: Magentic-One's agents whose messages are mostly pages, files and program output.
TOOL_AGENTS = {"WebSurfer", "FileSurfer", "ComputerTerminal"}


def texts_of(message):
    kind, content = message["type"], message["content"]
    if kind == "ThoughtEvent":
        return [("thoughts", content)]
    if kind == "ToolCallRequestEvent":
        return [("tool arguments", call["arguments"]) for call in content]
    if kind == "ToolCallExecutionEvent":
        return [("tool results", result["content"]) for result in content]
    if kind != "TextMessage":
        return []
    if message["source"] == "user":
        return [("tasks and simulated users", content)]
    return [("tool results" if message["source"] in TOOL_AGENTS else "text", content)]


def read():
    groups = defaultdict(list)
    for path in sorted(TRANSCRIPTS.glob("*.jsonl*")):
        with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
            for run in map(json.loads, file):
                for index, message in enumerate(run["messages"]):
                    for group, text in texts_of(message):
                        groups[group].append((f"{path.name} {run['id']} message {index}", text))
    return groups


def stream(pieces):
    """The unit or None, the number of pieces fed, and the seconds that they took."""
    feed, start = Stutter().feed, time.process_time()
    for count, piece in enumerate(pieces, 1):
        if unit := feed(piece):
            return unit, count, time.process_time() - start
    return None, len(pieces), time.process_time() - start


def cuts():
    """Every cut is printed, since only a reader can tell a wrong one from a real loop."""
    for group, texts in sorted(read().items()):
        cut = fed = seconds = 0
        for place, text in texts:
            pieces = TOKEN.findall(text)
            unit, count, took = stream(pieces)
            fed, seconds = fed + count, seconds + took
            if unit:
                cut += 1
                print(f"  {place}, piece {count:,} of {len(pieces):,}: {text.count(unit)} times {unit[:100]!r}")
        print(
            f"{group}: cuts {cut} of {len(texts):,} ({sum(len(text) for _, text in texts) / 1e6:.1f}M characters, "
            f"{sum(len(text) > 1000 for _, text in texts):,} over 1,000), {seconds / fed * 1e6:.2f} µs per piece"
        )


def speed():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(5000)]
    shapes = {
        "prose": lambda: " ".join(rng.choices(words, k=200)),
        "numbered list": lambda: "".join(f"\n{number}. {rng.choice(words)}" for number in range(1, 100)),
        "sparse numbers": lambda: "0, " * rng.randint(50, 600) + f"{rng.random()}, ",
    }
    for name, shape in shapes.items():
        text = "".join(shape() for _ in range(1000))
        _, count, seconds = stream(TOKEN.findall(text))
        whole = [stream([text * times])[2] / (len(text) * times) * 1e9 for times in (1, 4)]
        print(
            f"{name}: {seconds / count * 1e6:.2f} µs per piece; as one piece of {len(text) / 1e6:.1f} MB "
            f"{whole[0]:.0f} ms per MB, and of four times that {whole[1]:.0f}"
        )


if __name__ == "__main__":
    if TRANSCRIPTS.is_dir():
        cuts()
    else:
        print("Cuts are not counted: pass the folder with the public runs.")
    speed()
