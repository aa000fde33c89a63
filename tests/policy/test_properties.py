import asyncio
import json

from hypothesis import given

from stopwhen import TerminationCondition, conditions
from support.trees import COMBINATORS, LEAVES, build, conversations, from_module, outcome, recipes

ours = from_module(conditions)
policies = recipes(tuple(LEAVES), COMBINATORS)


@given(policies, conversations, conversations)
def test_reset_and_fresh_make_a_condition_as_new(recipe, before, after):
    async def main():
        used = build(recipe, ours)
        await outcome(used, before)
        twin = used.fresh()
        await used.reset()
        expected = await outcome(build(recipe, ours), after)
        assert await outcome(used, after) == expected
        assert await outcome(twin, after) == expected

    asyncio.run(main())


@given(policies, conversations)
def test_configs_round_trip(recipe, conversation):
    original = build(recipe, ours)
    loaded = TerminationCondition.load_component(json.loads(original.dump_component().model_dump_json()))
    assert repr(loaded) == repr(original)
    assert asyncio.run(outcome(loaded, conversation)) == asyncio.run(outcome(original, conversation))


@given(recipes(("MaxMessageTermination", "StopMessageTermination", "LoopTermination"), COMBINATORS), conversations)
def test_sharing_a_leaf_changes_nothing(recipe, conversation):
    made = {}
    shared = build(recipe, lambda name, arguments: made.setdefault(repr((name, arguments)), ours(name, arguments)))
    assert asyncio.run(outcome(shared, conversation)) == asyncio.run(outcome(build(recipe, ours), conversation))
