"""Print how KeyboardInterrupt and SystemExit leave a team. They end the event loop, so this is a process of its own."""

import asyncio
import json
import os

import stopwhen as sw
from support.agents import Custom
from support.scripted import Call, agent, build_team


def team_that_raises(error, place):
    def raise_at(here):
        if here == place:
            raise error

    def check(messages):
        raise_at("first check" if messages[-1].source == "user" else "check")

    async def reply(messages):
        raise_at("agent")
        return "hello"

    async def tool() -> str:
        raise_at("tool")
        return "done"

    def select(thread):
        raise_at("first selection" if len(thread) == 1 else "selection")
        return "a" if len(thread) == 1 else "b"

    members = [Custom("a", reply), agent("b", Call("tool"), tools=[tool])]
    return build_team("selector", members, sw.FunctionalTermination(check), selector_func=select, max_turns=2)


def outcome(team, run):
    async def caller():
        try:
            await team.run(task="go")
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            return f"{type(error).__name__} in the caller"

    try:
        return run(caller())
    except BaseException as error:
        return f"{type(error).__name__} from the loop"


def outcomes(wrap, run):
    places = ["first check", "check", "agent", "tool", "first selection", "selection"]
    return {
        f"{error.__name__} {place}": outcome(wrap(team_that_raises(error, place)), run)
        for error in (KeyboardInterrupt, SystemExit)
        for place in places
    }


def without_cleanup(coroutine):
    return asyncio.new_event_loop().run_until_complete(coroutine)


report = {
    "plain": outcomes(lambda team: team, without_cleanup),
    "supervised": outcomes(sw.supervise, without_cleanup),
    "under asyncio.run": outcomes(sw.supervise, asyncio.run),
}
print(json.dumps(report), flush=True)
os._exit(0)
