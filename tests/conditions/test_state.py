"""A built-in saves what it has seen of a run as JSON data, with the two methods that a user would write."""

import json

import pytest

import stopwhen as sw
from support import first_stop, say, tool_use

REQUEST, RESULT = tool_use(error=True)
BATCHES = [[REQUEST], [RESULT, say("The same reply.", tokens=(60, 40))]] * 9
STATEFUL = [
    sw.MaxMessageTermination(5),
    sw.TokenUsageTermination(500),
    sw.CostTermination(0.5, "m", prices={"m": (1000, 1000)}),
    sw.MaxToolCallTermination(5),
    sw.ToolErrorTermination(5),
    sw.LoopTermination(),
]


def resumed(condition):
    twin = condition.fresh()
    twin.load_state(json.loads(json.dumps(condition.save_state())))
    return twin


@pytest.mark.parametrize("condition", STATEFUL, ids=lambda condition: type(condition).__name__)
@pytest.mark.parametrize("pause", [3, 4, 5])
async def test_a_copy_with_that_value_stops_where_the_original_does(condition, pause):
    index, reason = await first_stop(condition.fresh(), *BATCHES)
    await first_stop(condition := condition.fresh(), *BATCHES[:pause])
    assert await first_stop(resumed(condition), *BATCHES[pause:]) == (index - pause, reason)


async def test_a_timeout_holds_seconds_and_no_instant(clock):
    timeout = sw.TimeoutTermination(60)
    for _ in range(2):
        clock.now += 40
        await timeout([])
    twin = resumed(timeout)
    clock.now = 0
    assert await twin([]) is None and twin.progress().used == 40
    clock.now = 20
    assert await twin([])
