import json

import pytest

import stopwhen as sw
from support import say

YES, NO = "Fine. APPROVE", "I cannot APPROVE this."


async def fires_at(condition, *said):
    """Give the number of the message at which it fires, or None."""
    await condition([say("Review it.", "user")])
    for number, (speaker, text) in enumerate(said):
        if await condition([say(text, speaker)]):
            return number
    return None


@pytest.mark.parametrize(
    ("options", "said", "expected"),
    [
        ({}, [("a", YES), ("b", YES), ("c", YES)], 2),
        ({}, [("a", YES), ("a", YES), ("b", YES), ("other", YES)], None),
        ({"needed": 2}, [("a", YES), ("b", NO), ("c", YES)], 2),
        ({"needed": 2}, [("a", YES), ("a", "On second thought, the title is wrong."), ("b", YES)], None),
        ({"needed": 2}, [("a", YES), ("writer", "A new draft."), ("b", YES)], 2),
        ({"needed": 2, "author": "writer"}, [("a", YES), ("writer", "A new draft."), ("b", YES), ("a", YES)], 3),
    ],
)
async def test_the_latest_message_of_each_source_counts(options, said, expected):
    assert await fires_at(sw.ConsensusTermination("APPROVE", ["a", "b", "c"], **options), *said) == expected


async def test_the_task_is_no_vote_and_a_reset_clears_the_votes():
    consensus = sw.ConsensusTermination("APPROVE", ["user", "a"])
    for _ in range(2):
        assert await consensus([say("APPROVE", "user")]) is None and await consensus([say(YES, "a")]) is None
        assert await consensus.check([say(YES, "user")]) == "Consensus on 'APPROVE' among 'a', 'user'"
        await consensus.reset()


async def test_it_shows_parses_dumps_and_saves():
    consensus = sw.ConsensusTermination("APPROVE", ["a", "b", "c"], 2, author="writer")
    await fires_at(consensus, ("a", YES))
    assert str(consensus.progress()).endswith("1/2 approvals")
    loaded = sw.TerminationCondition.load_component(json.loads(consensus.dump_component().model_dump_json()))
    assert repr(loaded) == repr(sw.parse_policy(repr(consensus))) == repr(consensus)
    loaded.load_state(json.loads(json.dumps(consensus.save_state())))
    assert await loaded([say(YES, "b")]) and loaded.last_stop[loaded].details["sources"] == ("a", "b")


def test_more_votes_than_sources_is_refused():
    with pytest.raises(ValueError, match="needed is 2, but there are only 1 sources"):
        sw.ConsensusTermination("APPROVE", ["a", "a"], 2)
