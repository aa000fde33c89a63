"""KeywordTermination on hard messages, beside a plain search. They are model-written and model-labelled."""

import asyncio
import json
from pathlib import Path

from stopwhen import KeywordTermination, TextMentionTermination
from stopwhen.messages import TextMessage


async def stops(kind, case):
    return bool(await kind(case["keyword"])([TextMessage(source="agent", content=case["message"])]))


async def main():
    with Path(__file__).with_suffix(".jsonl").open(encoding="utf-8") as lines:
        cases = [json.loads(line) for line in lines]
    for kind in (KeywordTermination, TextMentionTermination):
        wrong = [await stops(kind, case) for case in cases if not case["is_verdict"]]
        missed = [not await stops(kind, case) for case in cases if case["is_verdict"]]
        print(f"{kind.__name__}: {sum(wrong)} wrong stops in {len(wrong)}, {sum(missed)} misses in {len(missed)}")


if __name__ == "__main__":
    asyncio.run(main())
