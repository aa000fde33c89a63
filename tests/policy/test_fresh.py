import asyncio
import dataclasses
import threading
from types import SimpleNamespace

import stopwhen as sw
from stopwhen.messages import StopMessage
from support import first_stop, needs, say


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
        seen: list = dataclasses.field(default_factory=list)

        def check(self, messages):
            self.seen.extend(messages)
            return "two" if len(self.seen) == 2 else None

    original = Slotted()
    assert (await first_stop(original.fresh(), "a", "b"))[0] == 1 and original.seen == []


class Credit(sw.TerminationCondition):
    def __init__(self, app, *, others=()):
        self.app, self.account, self.others = app, app.account, others
        self.seen, self.mine = [], {"account": app.account, "log": []}

    async def check(self, messages):
        self.seen += messages
        self.mine["log"] += messages
        reasons = [await other.check(messages) for other in self.others]
        return "No credit" if self.mine["account"]["credit"] <= 0 else next(filter(None, reasons), None)


async def test_what_the_user_passed_is_shared_and_what_the_condition_made_is_copied():
    app = SimpleNamespace(account={"credit": 1})
    original = Credit(app)
    for twin in (original.fresh(), original.fresh().fresh(), (original | sw.MaxMessageTermination(9)).fresh()):
        app.account["credit"] = 1
        assert await twin([say()]) is None
        app.account["credit"] = 0
        assert await twin.check([say()]) == "No credit"
    assert original.fresh().app is app and (original.seen, original.mine["log"]) == ([], [])


async def test_conditions_that_the_user_passed_are_copied():
    inner = sw.MaxMessageTermination(2)
    original = Credit(SimpleNamespace(account={"credit": 1}), others=[inner])
    for _ in range(2):
        assert (await first_stop(original.fresh(), "a", "b"))[0] == 1
    assert inner.progress().used == 0


async def test_a_run_sees_the_apps_object_change():
    app = SimpleNamespace(account={"credit": 3})
    async with sw.Run(Credit(app) | sw.MaxMessageTermination(30)) as run:
        while await run.may_continue():
            app.account["credit"] -= 1
            await run.add_response("Bought.")
    assert app.account == {"credit": 0}


@needs("autogen_agentchat")
async def test_a_condition_on_autogens_base_class_shares_its_arguments_too():
    from autogen_agentchat.base import TerminationCondition

    class Theirs(TerminationCondition):
        terminated = False

        def __init__(self, account):
            self._account = account

        async def __call__(self, messages):
            return None if self._account["credit"] else StopMessage(content="No credit", source="Theirs")

        async def reset(self):
            pass

    account = {"credit": 1}
    twin = (sw.MaxMessageTermination(9) | Theirs(account)).fresh()
    account["credit"] = 0
    assert await twin.check([say()]) == "No credit"


async def test_a_lambda_and_a_helper_with_a_lock_belong_to_the_copy():
    class Tally:
        def __init__(self):
            self.lock, self.count = threading.Lock(), 0

    class Two(sw.TerminationCondition):
        def __init__(self):
            self.tally, self.is_over = Tally(), lambda: self.tally.count >= 2

        def check(self, messages):
            self.tally.count += len(messages)
            return "two" if self.is_over() else None

    original = Two()
    for twin in (original.fresh(), original.fresh()):
        assert [await twin.check([say()]) for _ in range(2)] == [None, "two"]
