import asyncio

import anyio
import pytest

import stopwhen as sw
from support import say
from support.custom import AutoGenForm


class Slow(AutoGenForm):
    resets = 0

    async def reset(self):
        with anyio.fail_after(30):
            await anyio.sleep(0.001)
        self.resets += 1
        self._terminated = False


class Wrapper(sw.OrTerminationCondition):
    async def reset(self):
        await super().reset()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("awaited", [True, False])
def test_a_truly_asynchronous_reset_runs_once_before_the_next_check(backend, awaited):
    async def main():
        slow = Slow()
        policy = slow | sw.MaxMessageTermination(9)
        await policy([say("stop")])
        pending = policy.reset()
        if awaited:
            await pending
            assert slow.resets == 1
        assert not policy.terminated
        assert await policy([say("go")]) is None
        assert slow.resets == 1

    anyio.run(main, backend=backend)


async def test_an_asynchronous_reset_that_nobody_awaits_waits_for_the_next_check():
    slow = Slow()
    await slow([say("stop")])
    slow.reset()
    await asyncio.sleep(0.01)
    assert (slow.resets, slow.terminated) == (0, False)
    assert await slow([say("go")]) is None
    assert slow.resets == 1


async def test_a_press_survives_a_reset_that_was_pending_before_it():
    class Button(sw.ExternalTermination):
        async def reset(self):
            await super().reset()

    button = Button().fresh()
    button.set()
    assert await button([])
    await button.reset()
    assert await button([]) is None


def test_without_an_event_loop():
    class Counting(sw.MaxMessageTermination):
        async def reset(self):
            await super().reset()
            self.was_reset = True

    counting, slow = Counting(1), Slow()
    policy = counting & slow
    assert asyncio.run(policy([say("stop")]))
    policy.reset()
    assert not (policy.terminated or counting.terminated)
    assert asyncio.run(policy([say("go")])) is None
    assert counting.was_reset and slow.resets == 1


@pytest.mark.parametrize("awaited", [True, False])
async def test_an_override_that_awaits_a_slow_child(awaited):
    slow = Slow()
    policy = Wrapper(slow, sw.ExternalTermination())
    await policy([say("stop")])
    pending = policy.reset()
    if awaited:
        await pending
    assert await policy([say("go")]) is None
    assert slow.resets == 1


async def test_it_is_a_coroutine_to_asyncio():
    first, second = Slow(), sw.MaxMessageTermination(1)
    await second([say()])
    await asyncio.gather(first.reset(), asyncio.create_task(second.reset()))
    assert first.resets == 1 and not second.terminated


async def test_a_failed_reset_reaches_the_next_check():
    class Broken(AutoGenForm):
        async def reset(self):
            await anyio.sleep(0)
            raise OSError("store is down")

    broken = Broken()
    broken.reset()
    with pytest.raises(OSError, match="store is down"):
        await broken([])
