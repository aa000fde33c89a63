import pickle
import re

import pytest

from stopwhen import LoopTermination
from stopwhen.messages import ToolCallSummaryMessage
from support import first_stop, say, tool_use

DRAFT = (
    "The harbour lies quiet under winter fog. Fishing boats rock against their ropes while gulls circle the market. "
    "An old keeper climbs the lighthouse stairs, counting each step aloud. Far offshore a bell buoy answers him."
)


def dialogue(*texts):
    return [say(text, "ab"[index % 2]) for index, text in enumerate(texts)]


def turn(**options):
    summary = ToolCallSummaryMessage(content=options.get("result", ""), source="agent", tool_calls=[], results=[])
    return [*tool_use(**options), summary]


LOOPS = {
    "blank": (["", " ", "\n", ""], 2, "gave blank replies"),
    "same reply": (
        ["The answer is 42.", "the answer is 42", "THE  ANSWER, is 42!", "The answer is 42"],
        3,
        "answer is 42",
    ),
    "same Chinese reply": (["答案是四十二。"] * 5, 3, "答案"),
    "thanks": (
        dialogue("Thank you!", "You're welcome!", "Thanks so much, I appreciate it.", "My pleasure. Have a great day!"),
        3,
        "My pleasure",
    ),
    "flowery thanks": (
        dialogue(
            "Thank you for the fantastic collaboration!",
            "The pleasure was entirely mine, friend.",
            "I appreciate your generous spirit.",
            "Likewise! Wishing you continued success.",
        ),
        3,
        "Likewise",
    ),
    "same result": ([turn(query="x", call_id=str(i)) for i in range(5)], 3, "tool 'search' gave the same result"),
    "same error": ([turn(result="denied", error=True) for _ in range(5)], 3, "the same error, 'Error: denied'"),
    "argument order": ([turn(a=1, b=2), turn(b=2, a=1)] * 2, 3, "search"),
    "tool cycle": ([turn(name="open"), turn(name="close")] * 4, 5, "'open'.*'close'"),
    "cycle of three": (
        [say("Plan the route", "a"), say("Check the weather", "b"), say("Book a hotel", "c")] * 4,
        7,
        "'a'.*'b'.*'c'",
    ),
    "rewording": (
        dialogue(
            "Please search the archive for the 1998 annual report of the company.",
            "I searched the archive but could not find the annual report.",
            "The company's annual report for 1998: can you search for it in the archive again?",
            "The report was not in the archive when I searched. I did not find it.",
            "Search again in the company archives and find that 1998 report.",
            "Still no annual report. My archive search could not find it.",
        ),
        5,
        "said nothing new",
    ),
}

PROGRESS = {
    "polling a tool": [turn(result=f"{DRAFT} {percent}%") for percent in range(30)],
    "polling with commentary": [[*tool_use(result=f"{i}%"), say("Still waiting.")] for i in range(30)],
    "polling in text": dialogue(
        *(text for i in range(30) for text in ("Status?", f"Build job running, stage compile, {i} files left in queue"))
    ),
    "polling through old numbers": [f"Done: {i} of 10, left: {10 - i}" for i in range(11)],
    "code that changes in its operators": [
        f"```\nif count {sign} limit: return total\n```" for sign in ("<", "<=", ">", ">=", "==")
    ],
    "polite work": dialogue(
        "Thanks! The parser drops trailing commas inside nested arrays.",
        "Thank you. I rewrote the tokenizer so separators become optional.",
        "Thanks. Unicode escapes still break surrogate pairs in strings.",
        "Glad you caught it. Decoding merges both halves before validation.",
    ),
    "paging": [turn(page=page, result="no match") for page in range(30)],
    "a word changed in each draft": dialogue(
        *(
            text
            for word in ["grey", "silver", "cold", "heavy", "pale", "thick", "salt"]
            for text in (DRAFT.replace("winter", word), "Revise it.")
        )
    ),
    "a draft cut down": [" ".join(DRAFT.split()[:3] + DRAFT.split()[3 + 3 * i :]) for i in range(6)],
    "a growing draft": [DRAFT + " And".join(f" verse {chr(97 + j) * 4}" for j in range(i)) for i in range(20)],
    "five reviewers agree once": [say("The contract is signed", "lead"), *(say("Agreed.", name) for name in "abcde")],
    "short answers": dialogue(
        *(text for pet in ["cat", "dog", "fox", "owl", "elk"] for text in (f"Is it a {pet}?", "No."))
    ),
    "a turn that found its way out": [[*tool_use() * 5, say("Found the report in another folder.")]],
}


@pytest.mark.parametrize("name", LOOPS)
async def test_a_loop_is_stopped_and_named(name):
    batches, index, pattern = LOOPS[name]
    loop = LoopTermination()
    for _ in range(2):
        stop = await first_stop(loop, *batches)
        assert stop and stop[0] == index and re.search(pattern, stop[1])
        assert loop.last_stop[loop].details["repeated"]
        loop.reset()


@pytest.mark.parametrize("name", PROGRESS)
async def test_progress_is_not_stopped(name):
    assert await first_stop(LoopTermination(), *PROGRESS[name]) is None


async def test_more_repeats_can_be_allowed():
    assert (await first_stop(LoopTermination(repeats=6), *[turn()] * 9))[0] == 6


async def test_memory_is_bounded():
    loop, sizes = LoopTermination(), []
    for block in (1, 2):
        for index in range(block * 1000, block * 1000 + 500):
            await loop([tool_use(call_id=str(index))[0], say(f"item {index} of lot {index * 3}")])
        sizes.append(len(pickle.dumps(loop)))
    assert sizes[1] < sizes[0] * 1.05
