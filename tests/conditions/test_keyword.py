import re

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen.messages import StructuredMessage, TextMessage, ThoughtEvent, ToolCallSummaryMessage
from support import say, tool_use

VERDICTS = [
    "APPROVE", "Looks good. APPROVE", "**APPROVE**", "Verdict: APPROVE.", "**Verdict:** APPROVE",
    "Verdict:\nAPPROVE", "APPROVE\nThe draft does not need more work.", "Not bad at all\r\n\r\nAPPROVE\r\n",
    "Fine\rAPPROVE", "Review\n\nAPPROVE\n\nIf you like, add a title.", "## APPROVE", "> APPROVE", "- APPROVE",
    "_APPROVE_", "__APPROVE__", "`APPROVE`", "```APPROVE```", '"APPROVE"', "[APPROVE]", "(APPROVE)",
    "<b>APPROVE</b>", "| APPROVE |", "✅ APPROVE 🎉", "APPROVE :tada:", "👍🏽APPROVE✔️", "APPROVE!!!", "APPROVE…",
    "\ufeffAPPROVE\u200b", "No issues found, APPROVE", "Looks good — APPROVE",
    "APPROVE - nice work", "APPROVE, no changes needed.", "Looks good APPROVE", "I APPROVE",
    "I APPROVE this draft.", "After reading it again, I APPROVE.", "My verdict is APPROVE",
    "Final answer: APPROVE", "Happy to APPROVE!", "The output is correct, APPROVE",
    "I could not APPROVE before. It is fixed now. APPROVE", "<think>Should I?</think>APPROVE",
    "```\nx = 1\n```\nAPPROVE", '{"verdict": "APPROVE", "score": 9}', "很好，APPROVE。",
    "APPROVE. Anything else?", "No issues so I APPROVE",
    "My final reply:\nAPPROVE", "Final output: APPROVE", "My decision is to APPROVE.", "```\nx = 1```\nAPPROVE",
    "It strips `<think>` tags now.\nAPPROVE",
    "| Docs | fine |\n| **Overall** | APPROVE |",
    "Fazit: APPROVE", "Sehr gut. APPROVE", "1. Fine.\n2. Also fine. APPROVE",
    "```\nAPPROVE\n```", "~~~\r\nAPPROVE\r\n~~~",
]  # fmt: skip
MENTIONS = [
    "NOT APPROVED", "NOT APPROVE", "**NOT** APPROVE", "_not_ APPROVE", "I cannot APPROVE this",
    "I can't APPROVE.", "I don’t APPROVE", "Verdict: do not APPROVE", "I am unable to APPROVE.",
    "Too early to APPROVE.", "APPROVED", "DISAPPROVE", "AUTO_APPROVE", "PRE-APPROVE", "APPROVE_ALL",
    "See APPROVE.md", "approve", "Say 'APPROVE' when done", "When done, say APPROVE.", "Reply with: APPROVE",
    "Reply with the following:\nAPPROVE", 'Just respond "APPROVE".', "End your reply with **APPROVE**",
    "I will APPROVE after the fix", "Fix it and I'll APPROVE.", "Please APPROVE",
    "If the tests pass, APPROVE.", "APPROVE, if the tests pass.", "APPROVE (once CI is green)",
    "I APPROVE once it is fixed", "Should I APPROVE?", "APPROVE?", "Do I APPROVE this?", "APPROVE/REJECT",
    "APPROVE or REJECT", "REJECT or APPROVE", "Waiting for APPROVE.", "The critic said APPROVE.",
    "APPROVE is the word I need", "APPROVE: no", "I would APPROVE.", "<think>APPROVE</think>Needs work.",
    "<think>\nAPPROVE", "APPROVE\n</think>\nNeeds work.", "```python\nprint(1)\nAPPROVE",
    "~~~\r\nx = 1\r\nAPPROVE\r\n~~~", "````\n```\nAPPROVE\n```\n````", "",
    "Fix these two issues before I APPROVE.", "Before I can APPROVE, the tests must pass.", "- [ ] APPROVE",
    "After you fix the bug, I APPROVE.", "I cannot, in good conscience, APPROVE.", "If v1.2 passes, APPROVE.",
    "The critic has to answer APPROVE.", "APPROVE: No, the tests fail.", "It sets `status = APPROVE`.",
    "Das ist leider kein APPROVE.", "Я не могу сказать APPROVE.", "Wenn die Tests bestehen, APPROVE.",
    "期待您的APPROVE！", "Make these changes and it is an APPROVE.", "APPROVE, but fix the injection first.",
    "APPROVE - the draft is ready\nREVISE - it needs work", "APPROVE, in this team, means that it ships.",
    "Verdict: APPROVE\n\nWait, I missed an injection.", "还有两处错误，改完我再给 APPROVE。",
    "Only the planner may end this, by sending\n\nAPPROVE\n\non a line of its own.", "Intro — APPROVE. Redo the rest.",
    "You wrote:\n\n> Fine. APPROVE.\n\nThat was the old draft.", '{"next": "coder", "on_success": "APPROVE"}',
    "intro ...... REJECT\nending ..... APPROVE", "Later I will post the following.\n\nAPPROVE\n\nFor now, go on.",
    "Naming — broken\nLocking — APPROVE", "> APPROVE\n\nI disagree.", 'You wrote "Fine. APPROVE"',
]  # fmt: skip


@pytest.mark.parametrize("text", VERDICTS)
async def test_a_verdict_fires(text):
    assert await sw.KeywordTermination("APPROVE").check([say(text, "critic")]) == "Verdict 'APPROVE' given by 'critic'"


@pytest.mark.parametrize("text", MENTIONS)
async def test_a_mention_does_not(text):
    assert await sw.KeywordTermination("APPROVE")([say(text)]) is None


@pytest.mark.parametrize(
    ("text", "fires"),
    [
        (text, True)
        for text in [
            "完成",
            "任务完成。",
            "任务已完成，谢谢",
            "不错，完成了！",
            "【完成】",
            "三个子任务都已处理，全部完成。",
        ]
    ]
    + [
        (text, False)
        for text in [
            "尚未完成",
            "还没有完成。",
            "无法完成",
            "任务难以完成。",
            "部分完成。",
            "我明天完成。",
            "完成后告诉我",
            "完成了吗？",
            "请回复“完成”",
            "我会尽快完成",
            "完成度很低",
            "第一步已完成，接下来进行第二步。",
            "数据收集完成。",
            "我们分三步完成：\n1. 搜索",
        ]
    ],
)
async def test_chinese(text, fires):
    assert bool(await sw.KeywordTermination("完成")([say(text)])) == fires


#: Model-labelled. For each keyword, replies that give it and replies that do not.
REPLIES = {
    "APPROVE": (
        [
            "APPROVE with minor nits", "I'm going to say APPROVE.", "I can now APPROVE this PR.", "我给出 APPROVE",
            "It copes when the list is empty, so APPROVE.", "非常不错APPROVE", "Round 1: REJECT\nVerdict: APPROVE",
            "APPROVE. Invalid tokens are now rejected.", "APPROVE\n\nNit: the title needs work.",
            "APPROVE\n\n(Previous verdict: REJECT)", "- [x] APPROVE\n- [ ] REJECT", "Verdict:\n```text\nAPPROVE\n```",
            'My review:\n```json\n{"notes": ["nicer if faster"], "decision": "APPROVE"}\n```\nThanks!',
            '{"items": [{"verdict": "REJECT"}], "verdict": "APPROVE"}', '{"APPROVE": true}',
            '{"status": "success", "data": {"decision": "APPROVE"}}', '{"feedback": "Good.\\nAPPROVE"}',
            '{"previous_verdict": "REJECT", "verdict": "APPROVE"}',
        ],
        [
            "I'm withholding APPROVE.", "I'd love to say APPROVE, but the tests fail.", "Options: APPROVE, REJECT",
            "Fix that and I'm happy to APPROVE.", "APPROVE with minor changes required before merge.",
            "修改完成后，我再给出APPROVE。", "Docs: APPROVE. Code: racy. I cannot APPROVE this PR.",
            "Naming: APPROVE\nOverall, this needs changes.", "Tests: APPROVE\nFinal verdict: HOLD",
            "When you are done, reply with:\n```\nAPPROVE\n```", "The script printed:\n```\nAPPROVE\n```",
            'For example: {"verdict": "APPROVE"}', '{"verdict": "REJECT", "reason": "Style alone: APPROVE"}',
            '{"files": [{"verdict": "APPROVE"}], "verdict": "REJECT"}', '{"APPROVE": false}',
            '[{"verdict": "REJECT"}, {"verdict": "APPROVE"}]', '{"properties": {"verdict": {"const": "APPROVE"}}}',
            '{"verdict": "APPROVE"}\nNo, the lock is wrong. Verdict: REJECT',
        ],
    ),
    "APPROVED": (
        ["Marking this as APPROVED", "The first draft was REJECTED. This version is APPROVED."],
        ["Verdict: REJECTED\n- Naming: APPROVED", "Intro: APPROVED\nPlease revise and resubmit.", "☐ APPROVED"],
    ),
    "PASS": (
        ["- lint: FAIL\n- unit: PASS\n\nOverall: PASS", "Result: PASS"],
        ["| a | FAIL |\n| b | PASS |", "I'm going to PASS this to the coder."],
    ),
    "TERMINATE": (
        ["TERMINATE\n\nVerdict: REJECTED", '{"verdict": "REJECT", "next": "TERMINATE"}'],
        ["Finally, I will say TERMINATE.", "I can TERMINATE the instance for you."],
    ),
    "DONE": (
        ["All five files are converted. DONE", "The task is DONE.", "Status: DONE", "The total is 42 DONE"],
        [
            "Step 1 is DONE.", "Schema migrated. DONE. Next I will write the API.", "DONE:\n- the schema",
            "Progress:\n- schema: DONE\n- API: in progress", "## API\nStatus: started\n## UI\nStatus: DONE",
            "Step 1: fetch\nStep 2: DONE",
        ],
    ),
    "CHECK: OK": (["**CHECK:** OK", "CHECK: `OK`"], ["End with **CHECK:** OK"]),
    "通过": (
        ["上一轮不通过，问题已修复。结论：通过", "没有发现问题，可以通过。", '{"verdict": "\\u901a\\u8fc7"}'],
        ["格式：通过\n综上，予以驳回。", "结论：不通过\n- 命名：通过", "补充测试后方可通过。", "修复后，可以通过。"],
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    ("word", "text", "fires"),
    [(word, text, text in given) for word, (given, others) in REPLIES.items() for text in given + others],
)
async def test_the_conclusion_decides(word, text, fires):
    assert bool(await sw.KeywordTermination(word)([say(text)])) == fires


@pytest.mark.parametrize(
    ("text", "word"),
    [("Naming: APPROVED\nVerdict: REJECTED", "REJECTED"), ("Round 1: REJECTED\nVerdict: APPROVED", "APPROVED")],
)
@pytest.mark.parametrize("words", [["APPROVED", "REJECTED"], ["REJECTED", "APPROVED"]])
async def test_the_record_has_the_concluding_word(words, text, word):
    keyword = sw.KeywordTermination(words)
    await keyword([say(text)])
    assert keyword.last_stop[keyword].observed == word


class Review(BaseModel):
    reason: str
    verdict: str


@pytest.mark.parametrize("format_string", [None, "{reason} {verdict}", "{reason}"])
@pytest.mark.parametrize(("reason", "verdict"), [("Fine if empty", "APPROVE"), ("Tidy. APPROVE", "REVISE")])
async def test_a_structured_message_is_read_by_field(reason, verdict, format_string):
    review = Review(reason=reason, verdict=verdict)
    message = StructuredMessage[Review](source="critic", content=review, format_string=format_string)
    assert bool(await sw.KeywordTermination("APPROVE")([message])) == (verdict == "APPROVE")


@pytest.mark.skipif("metadata" not in TextMessage.model_fields, reason="this AutoGen's messages have no metadata")
@pytest.mark.parametrize(
    ("output", "text", "fires"),
    [('{"verdict": "APPROVE"}', "Noted", True), ('{"verdict": "REJECT"}', "APPROVE", False), ("{", "Noted", False)],
)
async def test_an_output_tools_arguments_are_a_typed_verdict(output, text, fires):
    fields = {"content": text, "source": "critic", "metadata": {"output": output}}
    for message in TextMessage(**fields), ToolCallSummaryMessage(**fields, tool_calls=[], results=[]):
        assert bool(await sw.KeywordTermination("APPROVE")([message])) == fires


async def test_deep_or_broken_json_is_read_as_prose():
    for text in '{"a":' * 50_000 + "1" + "}" * 50_000, '{"a" ' * 50_000, '{"a": ' + "9" * 50_000 + "}":
        assert await sw.KeywordTermination("APPROVE")([say(f"{text}\nAPPROVE")])


async def test_only_agents_replies_count():
    summary = ToolCallSummaryMessage(content="APPROVE", source="a", tool_calls=[], results=[])
    others = [say("APPROVE", "user"), ThoughtEvent(content="APPROVE", source="a"), *tool_use(result="APPROVE"), summary]
    assert await sw.KeywordTermination("APPROVE")(others) is None
    assert await sw.KeywordTermination("APPROVE", sources="user")(others)
    assert await sw.KeywordTermination("APPROVE", sources="critic_2")([say("APPROVE", "critic")]) is None


async def test_the_task_is_ignored_and_a_person_named_user_is_not():
    keyword = sw.KeywordTermination("APPROVE")
    for _ in range(2):
        assert await keyword([say("APPROVE", "user")]) is None and await keyword([say("A draft.")]) is None
        assert await keyword.check([say("APPROVE", "user")]) == "Verdict 'APPROVE' given by 'user'"
        await keyword.reset()


async def test_several_words_and_case():
    for keyword in (
        sw.KeywordTermination(["APPROVE", "SHIP IT", "[DONE]"], ignore_case=True),
        sw.KeywordTermination("APPROVE", "SHIP IT", "[DONE]", ignore_case=True),
    ):
        await keyword([say("Great. Ship it!")])
        assert keyword.last_stop[keyword].observed == "SHIP IT"
        assert await keyword.fresh()([say("all good[done]")])


@pytest.mark.parametrize("unit", ["not APPROVE. ", "APPROVE ", " ", "*", "<think>", "`", ":\n", "_"])
async def test_long_repetitive_text(unit):
    assert await sw.KeywordTermination("APPROVE")([say(f"x {unit * 5000} not APPROVE {unit * 5000} x")]) is None


async def test_a_regex_match_is_in_the_record():
    score = sw.RegexTermination(re.compile(r"score: (?P<points>\d+)", re.IGNORECASE), sources="judge")
    score = sw.TerminationCondition.load_component(score.dump_component())
    assert await score([say("Score: 3", "other"), say("no score", "judge")]) is None
    await score([say("My SCORE: 9/10", "judge")])
    firing = score.last_stop[score]
    assert (firing.observed, firing.details["groups"], firing.details["named"]) == ("SCORE: 9", ("9",), {"points": "9"})


@pytest.mark.parametrize(
    ("text", "fires"),
    [
        ("Add tests and I can APPROVE.", False),
        ("One more revision and I can APPROVE.", False),
        ("To get this APPROVED, add a rollback plan.", False),
        ("Here is the new draft. I hope it earns your APPROVE.", False),
        ("This is APPROVED and ready to merge.", True),
        ("I hope this helps. APPROVE", True),
        ("Changes look right, so I APPROVE.", True),
    ],
)
async def test_a_word_that_waits_for_a_fix_is_no_verdict(text, fires):
    assert bool(await sw.KeywordTermination("APPROVE", "APPROVED")([say(text)])) == fires


@pytest.mark.parametrize("gap", [" ", "\n", "\n\n"])
@pytest.mark.parametrize(
    "reply",
    [
        "The shop closes at 5 p.m.",
        'The screen is 27" wide.',
        'The answer is "Paris"',
        "If you need more, let me know!",
        "I could not find it.",
        "1. Pack.\n2. Enjoy the trip.",
        "Step 1 failed, so I gave up.",
        "今天晴。",
    ],
)
async def test_the_word_after_a_replys_last_sentence_is_never_missed(reply, gap):
    assert await sw.KeywordTermination("TERMINATE")([say(f"{reply}{gap}TERMINATE")])
