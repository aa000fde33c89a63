import asyncio
import dataclasses
import threading

import stopwhen as sw
from support import first_stop, say


class Tally:
    count = 0


class Stateful(sw.TerminationCondition):
    def __init__(self, event):
        self.event = event
        self.tally = Tally()
        self.nested = {"lock": threading.Lock(), "seen": []}
        self.inner = sw.MaxMessageTermination(2)

    async def check(self, messages):
        self.tally.count += 1
        self.nested["seen"].extend(messages)
        return "event" if self.event.is_set() else await self.inner.check(messages)

    def reset(self):
        self.tally.count = 0
        self.nested["seen"].clear()
        self.inner.reset()


async def test_a_copy_is_unfired_and_leaves_the_original_alone():
    custom = Stateful(asyncio.Event())
    await custom([say()])
    twin = custom.fresh()
    assert (custom.tally.count, len(custom.nested["seen"])) == (1, 1)
    assert (twin.tally.count, twin.nested["seen"]) == (0, [])
    assert (await first_stop(twin, "a", "b"))[0] == 1
    assert custom.last_stop is None and twin.fresh().last_stop is None
    assert (await first_stop(custom, "b"))[0] == 0


async def test_events_and_locks_stay_shared():
    custom = Stateful(asyncio.Event())
    twin = custom.fresh()
    assert twin.nested["lock"] is custom.nested["lock"]
    custom.event.set()
    assert await twin.check([]) == "event"


async def test_a_predicate_stays_bound_to_its_object():
    class Flag:
        up = False

        def is_up(self, messages):
            return self.up

    flag = Flag()
    twin = sw.FunctionalTermination(flag.is_up).fresh()
    flag.up = True
    assert await twin([])


async def test_the_original_is_found_in_a_copys_record():
    approved, limit = sw.TextMentionTermination("OK"), sw.MaxMessageTermination(5)
    twin = (approved | limit).fresh().fresh()
    await twin([say("OK")])
    assert approved in twin.last_stop and limit not in twin.last_stop
    assert approved.fresh() not in twin.last_stop


async def test_the_original_button_reaches_its_copies_but_not_the_reverse():
    button = sw.ExternalTermination()
    button.set()
    first, second = button.fresh(), button.fresh().fresh()
    assert await first([]) is None
    button.clear()
    first.set()
    assert await first([]) and await second([]) is None and await button([]) is None
    button.set()
    assert await second([])


def test_a_childs_own_fresh_is_used():
    class Own(sw.MaxMessageTermination):
        def fresh(self):
            twin = super().fresh()
            twin.marked = True
            return twin

    assert (Own(1) | sw.ExternalTermination()).fresh()._conditions[0].marked


async def test_state_in_slots_is_copied():
    @dataclasses.dataclass(slots=True)
    class Slotted(sw.TerminationCondition):
        seen: list

        def check(self, messages):
            self.seen.extend(messages)
            return "two" if len(self.seen) == 2 else None

    original = Slotted([])
    assert (await first_stop(original.fresh(), "a", "b"))[0] == 1 and original.seen == []
