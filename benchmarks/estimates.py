"""How far a hard cap's estimate of a request's input is from the provider's count, on recorded calls.

    python -m benchmarks.estimates calls.jsonl.xz

Each line of the file has `calls`, each with a `url`, a `status`, and the bodies that were `sent` and `got`.
"""

import json
import lzma
import re
import statistics
import sys
import warnings
from collections import defaultdict
from contextlib import suppress

import httpx

import stopwhen as sw

#: A request is of the first kind that its JSON shows.
KINDS = {
    "a provider's own tools": r'"type": ?"(web_|file_search|code_|mcp|image_gen|advisor|tool_search)|google_?[sS]earch',
    "a history that the provider keeps": r'"(previous_response_id|conversation|cachedContent)": ?"',
    "images, sound or files": r'(image|audio|video)/|pdf|"(image|image_url|input_image|input_audio|document|file_id)"',
    "text, with or without tools": "",
}


def replayed(call, cap):
    """Send a call to its recorded answer under a hard cap, and give the block's handle."""
    sent, got = (call[side].encode(errors="surrogateescape") for side in ("sent", "got"))
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=iter([got]))))
    with suppress(sw.Interrupted), sw.stop_when(sw.TokenUsageTermination(cap, hard=True)) as handle:
        client.post(call["url"], content=sent)
    return handle


def ratio_of(call):
    """Give the estimate, which a refusal names, over the provider's count. Gives None if either is missing."""
    refusal = re.search(r"about (\d+) input", str(replayed(call, 1).last_stop))
    usage = replayed(call, 10**12).usage
    return int(refusal[1]) / usage.input_tokens if refusal and usage.input_tokens and not usage.estimated else None


def main(file):
    ratios = defaultdict(list)
    with lzma.open(file, "rt", encoding="utf-8") as lines:
        for call in (call for line in lines for call in json.loads(line)["calls"] if call["status"] < 300):
            if ratio := ratio_of(call):
                ratios[next(kind for kind, sign in KINDS.items() if re.search(sign, call["sent"]))].append(ratio)
    for kind, values in ratios.items():
        too_low = sum(value < 1 for value in values) / len(values)
        print(f"{kind}: {len(values)} calls, median {statistics.median(values):.2f}x, too low in {too_low:.1%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", sw.StopwhenWarning)
    main(*sys.argv[1:])
