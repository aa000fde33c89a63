import re

import pytest

import stopwhen as sw
from stopwhen.messages import ThoughtEvent, ToolCallSummaryMessage
from support import say, tool_use

VERDICTS = [
    "APPROVE", "Looks good. APPROVE", "**APPROVE**", "Verdict: APPROVE.", "**Verdict:** APPROVE",
    "Verdict:\nAPPROVE", "APPROVE\nThe draft does not need more work.", "Not bad at all\r\n\r\nAPPROVE\r\n",
    "Fine\rAPPROVE", "Review\n\nAPPROVE\n\nIf you like, add a title.", "## APPROVE", "> APPROVE", "- APPROVE",
    "_APPROVE_", "__APPROVE__", "`APPROVE`", "```APPROVE```", '"APPROVE"', "[APPROVE]", "(APPROVE)",
    "<b>APPROVE</b>", "| APPROVE |", "✅ APPROVE 🎉", "APPROVE :tada:", "👍🏽APPROVE✔️", "APPROVE!!!", "APPROVE…",
    "\ufeffAPPROVE\u200b", "No issues found, APPROVE", "I have no concerns: APPROVE", "Looks good — APPROVE",
    "APPROVE - nice work", "APPROVE, no changes needed.", "Looks good APPROVE", "I APPROVE",
    "I APPROVE this draft.", "After reading it again, I APPROVE.", "My verdict is APPROVE",
    "Final answer: APPROVE", "Happy to APPROVE!", "The output is correct, APPROVE",
    "I could not APPROVE before. It is fixed now. APPROVE", "<think>Should I?</think>APPROVE",
    "```\nx = 1\n```\nAPPROVE", '{"verdict": "APPROVE", "score": 9}', "很好，APPROVE。",
    "APPROVE. Anything else?", "No issues so I APPROVE",
    "My final reply:\nAPPROVE", "Final output: APPROVE", "My decision is to APPROVE.", "```\nx = 1```\nAPPROVE",
    "I APPROVE this draft after reviewing the changes.", "It strips `<think>` tags now.\nAPPROVE",
    "Here is what I have to say:\n\nAPPROVE",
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
    "<think>\nAPPROVE", "APPROVE\n</think>\nNeeds work.", "```\nAPPROVE\n```", "```python\nprint(1)\nAPPROVE",
    "~~~\r\nAPPROVE\r\n~~~", "````\n```\nAPPROVE\n```\n````", "",
    "Fix these two issues before I APPROVE.", "Before I can APPROVE, the tests must pass.", "- [ ] APPROVE",
    "After you fix the bug, I APPROVE.", "I cannot, in good conscience, APPROVE.", "If v1.2 passes, APPROVE.",
    "The critic has to answer APPROVE.", "APPROVE: No, the tests fail.", "It sets `status = APPROVE`.",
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
            "申请完成",
            "我已将任务完成。",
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
        ]
    ],
)
async def test_chinese(text, fires):
    assert bool(await sw.KeywordTermination("完成")([say(text)])) == fires


async def test_only_agents_replies_count():
    summary = ToolCallSummaryMessage(content="APPROVE", source="a", tool_calls=[], results=[])
    others = [say("APPROVE", "user"), ThoughtEvent(content="APPROVE", source="a"), *tool_use(result="APPROVE"), summary]
    assert await sw.KeywordTermination("APPROVE")(others) is None
    assert await sw.KeywordTermination("APPROVE", sources="user")(others)
    assert await sw.KeywordTermination("APPROVE", sources="critic_2")([say("APPROVE", "critic")]) is None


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
