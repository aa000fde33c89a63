"""A user's program beside AutoGen. A checker must flag the lines that end in `wrong` or its own name, and no other."""

from collections.abc import Sequence

from autogen_agentchat import messages as theirs
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.base import TaskResult
from autogen_agentchat.conditions import MaxMessageTermination as TheirLimit
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.ui import Console
from autogen_core import Component
from pydantic import BaseModel
from typing_extensions import Self, assert_type

from stopwhen import Run, StopRecord, TerminationCondition, supervise
from stopwhen.base import AnyCondition
from stopwhen.conditions import FunctionalTermination, MaxMessageTermination, OrTermination, TextMentionTermination
from stopwhen.messages import BaseAgentEvent, BaseChatMessage, Message, StopMessage
from stopwhen.supervision import SupervisedTeam


class Plain(TerminationCondition):
    def check(self, messages: Sequence[Message]) -> str | None:
        return None


class Guide(TerminationCondition):
    async def check(self, messages: Sequence[Message]) -> str | None:
        return None

    def reset(self) -> None:  # mypy
        pass

    @property
    def terminated(self) -> bool:
        return False


class Settings(BaseModel):
    word: str


class Classic(TerminationCondition, Component[Settings]):
    component_config_schema = Settings

    async def __call__(self, messages: Sequence[BaseAgentEvent | BaseChatMessage]) -> StopMessage | None:
        return None

    async def reset(self) -> None:
        pass

    def _to_config(self) -> Settings:
        return Settings(word="x")

    @classmethod
    def _from_config(cls, config: Settings) -> Self:
        return cls()


class Extended(MaxMessageTermination):
    async def __call__(self, messages: Sequence[theirs.BaseAgentEvent | BaseChatMessage]) -> theirs.StopMessage | None:
        return await super().__call__(messages)

    async def reset(self) -> None:
        await super().reset()


async def main() -> None:
    approved = TextMentionTermination("APPROVE", sources="critic")
    policy = approved | Plain() | (Guide() & Classic()) | TheirLimit(3)
    policy = policy & OrTermination([Extended(3), FunctionalTermination(lambda messages: len(messages) > 1)])
    RoundRobinGroupChat([UserProxyAgent("a")], termination_condition=policy)
    RoundRobinGroupChat([UserProxyAgent("a")], termination_condition=TheirLimit(3) | policy)
    team = supervise(RoundRobinGroupChat([UserProxyAgent("a")], termination_condition=policy))
    assert_type(await Console(team.run_stream(task="go")), TaskResult)
    print(await approved.check([]))
    assert_type(approved.fresh(), TextMentionTermination)
    assert_type(policy.last_stop, StopRecord | None)
    assert_type(TerminationCondition.load_component(policy.dump_component(), allow=[Classic]), TerminationCondition)
    policy.reset()
    await policy.reset()
    assert_type(team, SupervisedTeam)
    assert_type(team.policy, AnyCondition | None)
    Run(TheirLimit(3), theirs.TextMessage(source="user", content="go"))
    supervise(policy)  # wrong
    print(team.last_stopp)  # wrong
    RoundRobinGroupChat([UserProxyAgent("a")], termination_condition=Run(policy))  # wrong
