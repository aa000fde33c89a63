import copy
import pickle

import pytest
from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.base import Team
from autogen_agentchat.teams import BaseGroupChat, RoundRobinGroupChat, Swarm
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.models import UserMessage
from autogen_core.tools import FunctionTool, StaticWorkbench
from autogen_ext.models.replay import ReplayChatCompletionClient

import stopwhen as sw
from stopwhen.supervision import SupervisedTeam
from support.agents import Custom, total

WAYS = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda item: pickle.loads(pickle.dumps(item))}
QUESTION = [UserMessage(content="?", source="user")]


def echo(text: str) -> str:
    return text


def replaying():
    return ReplayChatCompletionClient(["first", "second", "third"])


class OwnCopy(ReplayChatCompletionClient):
    def __copy__(self):
        twin = object.__new__(OwnCopy)
        vars(twin).update(vars(self))
        return twin


def with_own_function():
    client = replaying()
    client.create = replaying().create
    return client


SUBJECTS = {
    "client": replaying,
    "client with __copy__": lambda: OwnCopy(["first", "second"]),
    "client with its own function": with_own_function,
    "tool": lambda: FunctionTool(echo, ""),
    "workbench": lambda: StaticWorkbench([]),
    "agent": lambda: AssistantAgent("helper", replaying()),
    "agent tool": lambda: AgentTool(AssistantAgent("helper", replaying())),
    "team": lambda: RoundRobinGroupChat([AssistantAgent("helper", replaying())], max_turns=1),
}


async def during_a_run(subject, action):
    results = []

    async def reply(messages):
        results.append(await action(subject))
        return "done"

    team = sw.supervise(RoundRobinGroupChat([Custom("a", reply)], max_turns=1))
    await team.run(task="go")
    return results[0], team


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", SUBJECTS)
async def test_copying_during_a_run_is_as_outside_one(kind, way):
    async def attempt(subject):
        try:
            twin = WAYS[way](subject)
        except Exception as error:
            return repr(error)
        return type(twin), sorted(vars(twin))

    subject = SUBJECTS[kind]()
    before = await attempt(subject), dict(vars(type(subject))), dict(vars(subject))
    during, _ = await during_a_run(subject, attempt)
    assert (during, dict(vars(type(subject))), dict(vars(subject))) == before


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["client", "client with __copy__"])
async def test_a_copy_is_independent(kind, way):
    async def use_a_copy(client):
        return (await WAYS[way](client).create(QUESTION)).content

    client = SUBJECTS[kind]()
    said, _ = await during_a_run(client, use_a_copy)
    assert said == (await client.create(QUESTION)).content == "first"


@pytest.mark.parametrize("way", ["deepcopy", "pickle"])
@pytest.mark.parametrize("kind", ["client", "client with its own function"])
async def test_a_copied_method_is_independent_and_the_original_is_counted(kind, way):
    async def use_both(client):
        return await WAYS[way](client.create)(QUESTION), await client.create(QUESTION)

    (copied, original), team = await during_a_run(SUBJECTS[kind](), use_both)
    assert copied.content == original.content == "first" and total(team.last_usage) == total(original.usage) > 0


@pytest.mark.parametrize("way", WAYS)
async def test_a_supervised_team_can_be_copied(way):
    twin = WAYS[way](sw.supervise(SUBJECTS["team"]()))
    assert type(twin) is SupervisedTeam and (await twin.run(task="go")).messages[-1].content == "first"


def supervised():
    members = [AssistantAgent("a", replaying())]
    return sw.supervise(RoundRobinGroupChat(members, termination_condition=sw.MaxMessageTermination(2)))


@pytest.mark.parametrize("loader", [Team, BaseGroupChat, RoundRobinGroupChat, SupervisedTeam])
async def test_a_config_loads_where_the_teams_did_and_stays_supervised(loader):
    config = supervised().dump_component()
    loaded = loader.load_component(config)
    assert type(loaded) is SupervisedTeam and loaded.dump_component() == config
    assert (await loaded.run(task="go")).stop_reason == loaded.last_stop.reason


def test_a_config_does_not_load_as_another_kind_of_team():
    with pytest.raises(TypeError, match="Expected type does not match"):
        Swarm.load_component(supervised().dump_component())


@pytest.mark.parametrize(
    "build",
    [
        lambda team: TeamTool(team, "inner", "helps"),
        lambda team: RoundRobinGroupChat([team, UserProxyAgent("person")]),
        lambda team: SocietyOfMindAgent("society", team, replaying()),
    ],
)
def test_a_config_loads_inside_another(build):
    outer = build(supervised())
    config = type(outer).load_component(outer.dump_component()).dump_component()
    assert config == outer.dump_component() and "stopwhen.supervision.SupervisedTeam" in config.model_dump_json()


STORED = {
    "provider": "stopwhen.supervision.SupervisedTeam",
    "component_type": "team",
    "version": 1,
    "component_version": 1,
    "description": "An AutoGen team whose policy holds in the middle of a turn.",
    "label": "SupervisedTeam",
    "config": {
        "team": {
            "provider": "autogen_agentchat.teams.RoundRobinGroupChat",
            "component_type": "team",
            "version": 1,
            "component_version": 1,
            "description": "A team that runs a group chat with participants taking turns in a round-robin fashion\n    to publish a message to all.",  # noqa: E501
            "label": "RoundRobinGroupChat",
            "config": {
                "name": "RoundRobinGroupChat",
                "description": "A team of agents.",
                "participants": [
                    {
                        "provider": "autogen_agentchat.agents.UserProxyAgent",
                        "component_type": "agent",
                        "version": 1,
                        "component_version": 1,
                        "description": "An agent that can represent a human user through an input function.",
                        "label": "UserProxyAgent",
                        "config": {"name": "a", "description": "A human user"},
                    }
                ],
                "termination_condition": {
                    "provider": "stopwhen.conditions.TimeoutTermination",
                    "component_type": "termination",
                    "version": 1,
                    "component_version": 1,
                    "description": "Stop after `timeout_seconds`. The clock starts at the first check after construction or reset.",  # noqa: E501
                    "label": "TimeoutTermination",
                    "config": {"timeout_seconds": 5},
                },
                "emit_team_events": False,
            },
        }
    },
}


@pytest.mark.parametrize("loader", [Team, BaseGroupChat, RoundRobinGroupChat])
def test_a_config_stored_by_an_earlier_release_loads(loader):
    loaded = loader.load_component(STORED)
    assert type(loaded) is SupervisedTeam and repr(loaded.policy) == "TimeoutTermination(5)"
    assert loaded.dump_component().model_dump(exclude={"config"}) == {k: v for k, v in STORED.items() if k != "config"}
