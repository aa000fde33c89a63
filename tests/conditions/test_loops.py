import itertools
import pickle
import re
import subprocess
import sys
import tracemalloc
import uuid

import pytest

from stopwhen import LoopTermination
from stopwhen.messages import CodeExecutionEvent, CodeGenerationEvent, MultiModalMessage, ToolCallSummaryMessage
from support import first_stop, needs, say, tool_use

DRAFT = (
    "The harbour lies quiet under winter fog. Fishing boats rock against their ropes while gulls circle the market. "
    "An old keeper climbs the lighthouse stairs, counting each step aloud. Far offshore a bell buoy answers him."
)


def dialogue(*texts):
    return [say(text, "ab"[index % 2]) for index, text in enumerate(texts)]


def turn(**options):
    summary = ToolCallSummaryMessage(content=options.get("result", ""), source="agent", tool_calls=[], results=[])
    return [*tool_use(**options), summary]


def chat(*steps):
    return [say(text, source) for step in steps for text, source in zip(step, ("coder", "executor"), strict=True)]


def own_code(code, output, remark):
    fields = {"source": "coder", "retry_attempt": 0}
    return [
        CodeGenerationEvent(content=f"{remark}\n```py\n{code}\n```", code_blocks=[], **fields),
        CodeExecutionEvent(result={"exit_code": 0, "output": output}, **fields),
        say(remark, "coder"),
    ]


REMARKS = ["Perhaps caching.", "Suspect the network.", "Blame permissions.", "Another theory: timing.", "Odd, truly."]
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
    "a job that stays pending": ([turn(result="It is still running.")] * 70, 63, "search"),
    "a result that speaks of running": ([turn(result="The result of running the tests: 3 red")] * 5, 3, "search"),
    "a deadlock": (dialogue(*["I want P1, S1 and W1.", "I want P2, S2 and W2."] * 4), 5, "said nothing new"),
    "argument order": ([turn(a=1, b=2), turn(b=2, a=1)] * 2, 3, "search"),
    "tool cycle": ([turn(name="open"), turn(name="close")] * 4, 4, "3 of the last 5.*'open'.*'close'"),
    "a long tool cycle": ([turn(page=page) for page in range(12)] * 3, 25, "no progress in 14 steps"),
    "detours": ([turn(query=query) for query in "aabacaa"], 5, "3 of the last 5 steps"),
    "case and punctuation": ([turn(query=q) for q in ("Jo Doe", "jo doe", '"Jo Doe"', "jo-doe")], 3, "search"),
    "new words around one call": ([[*tool_use(), say(remark)] for remark in REMARKS], 3, "search"),
    "new words around one command": (
        chat(*((f"{remark}\n```sh\npytest\n```", f"1 failed in 0.{i}s") for i, remark in enumerate(REMARKS))),
        7,
        "the same code gave the same reply from 'executor'",
    ),
    "an agent that runs its own code": ([own_code("print(x)", "NameError", remark) for remark in REMARKS], 3, "Name"),
    "one draft and a reviewer's rewordings": (
        chat(
            *(("```py\nx = 1\n```", review) for review in ("Rename x.", "Please rename x!", "x: rename", "Rename it"))
        ),
        7,
        "'executor' said nothing new",
    ),
    "Chinese goodbyes": (
        dialogue(
            "非常感谢你的耐心解答！",
            "不客气，如果还有其他问题，欢迎随时联系我。",
            "谢谢，祝你周末愉快！",
            "好的，保重，拜拜！",
        ),
        3,
        "保重",
    ),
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
    "a job that is pending": [t for _ in range(50) for t in (turn(name="wait"), turn(result='{"state": "queued"}'))],
    "new offers in old words": dialogue(
        *(f"We propose price P{a}, slot S{b} and plan W{c}." for a, b, c in itertools.product("123", repeat=3))
    ),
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
    "polling with a pause between": [t for i in range(30) for t in (turn(name="wait"), turn(result=f"{i}% in 3s"))],
    "commands in the same words": chat(
        *((f"Next.\n```sh\nsed -n '{i % 3},{i}p' main.py\n```", "return total") for i in range(30))
    ),
    "one command whose output moves": chat(*(("```sh\npytest\n```", f"{30 - i} failed in 0.3s") for i in range(30))),
    "a comparison that changes": [turn(query=f"age {sign} 5", result="") for sign in ("<", "<=", ">", ">=", "!=")],
    "a sign that changes": [turn(step=step, result="ok") for step in (1, -1, 2, -2, 3, -3)],
    "one lookup for each new request": [
        batch for remark in REMARKS for batch in (say(remark, "user"), [*tool_use(), say("Here it is.")])
    ],
    "the same lookup before each chapter": [
        [*tool_use(), say(" ".join(f"word{i}x{j}" for j in range(80)))] for i in range(9)
    ],
    "a queue of ids": [turn(result=f"next job: {uuid.UUID(int=i)}") for i in range(9)],
    "polite Chinese work": dialogue(
        "谢谢！解析器会丢掉嵌套数组末尾的逗号。",
        "感谢指出，我重写了分词逻辑，分隔符现在可选。",
        "谢谢。转义序列仍然破坏代理对。",
        "辛苦了，解码阶段先合并两半再做校验。",
    ),
    "the same checks after each edit": [
        turn(name=name, result=result, **({"file": file} if name == "edit" else {}))
        for file in "abcdef"
        for name, result in (("edit", f"Edited {file}.py"), ("lint", "Clean"), ("types", "OK"), ("test", "40 passed"))
    ],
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
        assert stop and stop[0] == index and stop[1].startswith("Loop detected")
        summary, repeated = stop[1].partition(": ")[0], loop.last_stop[loop].details["repeated"]
        assert re.search(pattern, f"{summary}: {'; '.join(repeated)}")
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


VOLATILE = [
    "1 failed in 0.{n}s", "Ran 3 tests in {n}.5 seconds", "real\t0m{n}.004s", "timed out after {n}ms", "took 1m {n}s",
    '{{"elapsed": 0.{n}, "ok": false}}', "duration_ms={n}", "耗时{n}秒", "2026-01-05T10:00:{n}.123Z ERROR refused",
    "Mon, 05 Jan 2026 10:{n}:07 GMT", "2026-01-05 10:{n}", '{{"created_at": 17000000{n}}}', "[17000000{n}.5] refused",
    "<Page object at 0x7f3a9c0d{n}f0>", "429 (request id: ab{n}cd)", '{{"requestId":"{n}-x"}}', "see req_8f{n}a1b2c3",
    "Error 500, ref 123e4567-e89b-12d3-a456-4266141740{n}", " 40%|####| 4/10 [00:{n}<00:09, {n}.1it/s]",
    "datetime.datetime(2026, 1, 5, 10, 0, {n}, 5123)", "/tmp/tmpab{n}cdef: no such file",
    "Time: {n} ms", "time=10:00:{n}",
]  # fmt: skip
MOVING = [
    "{n} failed in 0.3s", "{n}% done after 3s", "{n} steps left", "{n} of 99 files", "loss: 0.{n}", "{n} MB",
    "17000000{n} bytes", "{n} samples", "{n} minor issues", "exit 0x{n}", "2026-01-{n}", "uptime: {n}%",
    "synced up to 2026-03-{n} 00:00:00", "{n} minutes remaining", "page {n}", "12:00:00 row {n}",
]  # fmt: skip


@pytest.mark.parametrize("template", VOLATILE + MOVING)
async def test_what_makes_a_result_new(template):
    results = [template.format(n=n) for n in range(11, 19)]
    as_tools = await first_stop(LoopTermination(), *(turn(result=result) for result in results))
    as_chat = await first_stop(LoopTermination(), *chat(*(("```sh\nmake\n```", result) for result in results)))
    assert bool(as_tools) == bool(as_chat) == (template in VOLATILE)


async def test_an_ignored_tool_neither_counts_nor_hides_another():
    loop = LoopTermination(ignore_tools="status")
    loop = LoopTermination.load_component(loop.dump_component())
    assert repr(loop) == "LoopTermination(ignore_tools=['status'])"
    assert await first_stop(loop, *[[*tool_use("status"), say("Waiting.")], turn(name="status")] * 30) is None
    assert (await first_stop(loop, *[turn(name="status"), turn()] * 9))[0] == 7
    moving = [t for i in range(30) for t in (turn(name="wait"), turn(name="status", result=f"{i}%"))]
    assert await first_stop(loop.fresh(), *moving) is None
    assert LoopTermination().dump_component().config == {"repeats": 3}


@needs("autogen_agentchat")
@pytest.mark.parametrize("changes", [True, False])
async def test_an_image_is_part_of_a_message(changes):
    from autogen_core import Image
    from PIL.Image import new

    shots = [Image(new("RGB", (4, 4), (i * changes, 0, 0))) for i in range(9)]
    messages = [MultiModalMessage(source="surfer", content=["Here is the page.", shot]) for shot in shots]
    assert bool(await first_stop(LoopTermination(), *messages)) != changes


@pytest.mark.parametrize("shape", [say, lambda text: tool_use(result=text), lambda text: tool_use(query=text)])
async def test_a_huge_message_costs_little_memory_and_a_change_in_its_middle_is_seen(shape):
    half = " ".join(map(str, range(500_000)))
    same, edited = [shape(f"{half} x {half}")] * 4, [shape(f"{half} {letter} {half}") for letter in "abcde"]
    loop = LoopTermination()
    tracemalloc.start()
    assert await first_stop(loop, *edited) is None
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(half)
    assert (await first_stop(loop, *same))[0] == 3


async def test_what_it_has_seen_means_the_same_in_another_process():
    loop = LoopTermination()
    await first_stop(loop, *[turn()] * 3)
    program = "import asyncio, pickle, sys; l, b = pickle.load(sys.stdin.buffer); print(asyncio.run(l.check(b)))"
    done = subprocess.run([sys.executable, "-c", program], input=pickle.dumps((loop, turn())), capture_output=True)
    assert done.stdout.startswith(b"Loop detected"), done.stderr


def test_a_subclass_with_its_own_check_still_gets_whole_turns():
    class Mine(LoopTermination):
        async def check(self, messages):
            return await super().check(messages)

    class Eager(Mine):
        mid_turn = True

    assert (Mine.mid_turn, Eager.mid_turn, type("Renamed", (LoopTermination,), {}).mid_turn) == (False, True, True)


@pytest.mark.parametrize(("ignored", "fires"), [(None, False), ("description", True)])
async def test_an_ignored_argument_is_left_out_of_the_comparison(ignored, fires):
    loop, turns = LoopTermination(ignore_arguments=ignored), [turn(command="ls", description=one) for one in REMARKS]
    assert any([await loop(batch) for batch in turns[:4]]) == fires
