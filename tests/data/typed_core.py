"""A user's program, with or without AutoGen. A checker must flag the lines that end in `wrong`, and no other."""

from collections.abc import Sequence

from pydantic import BaseModel
from typing_extensions import Self, assert_type

from stopwhen import (
    Budget,
    BudgetTermination,
    ExternalTermination,
    MaxMessageTermination,
    Run,
    StopRecord,
    TerminatedException,
    TerminationCondition,
    TokenUsageTermination,
)
from stopwhen.base import AnyCondition, Component, ComponentModel, Firing, Progress
from stopwhen.conditions import Account, BudgetStatus
from stopwhen.messages import (
    BaseAgentEvent,
    FunctionCall,
    Message,
    RequestUsage,
    SelectorEvent,
    StopMessage,
    StructuredMessage,
    TextMessage,
    ThoughtEvent,
)
from stopwhen.testing import Replay, replay


class Settings(BaseModel):
    word: str


class Plain(TerminationCondition):
    mid_turn = True

    def check(self, messages: Sequence[Message]) -> str | None:
        for message in messages:
            if isinstance(message, TextMessage | ThoughtEvent | SelectorEvent):
                return str(message.content)
            print(message.sauce)  # wrong
        self.check_agian()  # wrong
        return None

    async def reset(self) -> None:
        pass


class Classic(TerminationCondition, Component[Settings]):
    component_config_schema = Settings

    @property
    def terminated(self) -> bool:
        return self._terminated

    async def __call__(self, messages: Sequence[Message]) -> StopMessage | None:
        return StopMessage(source="classic", content="Stop")

    def _to_config(self) -> Settings:
        return Settings(word="x")

    @classmethod
    def _from_config(cls, config: Settings) -> Self:
        return cls()


class Extended(MaxMessageTermination):
    async def check(self, messages: Sequence[Message]) -> str | None:
        return await super().check(messages) if self._message_count < self._max_messages else None


class Note(BaseAgentEvent):
    def to_text(self) -> str:
        return "note"


async def right(account: Account, other: AnyCondition) -> None:
    policy = Plain() | Classic() & Extended(3) | other | BudgetTermination(account)
    policy |= MaxMessageTermination(float("inf")) | TokenUsageTermination(float("inf"))
    typed = StructuredMessage[Settings](source="a", content=Settings(word="x"))
    assert_type(typed.content, Settings)
    assert_type(TextMessage.load({}), TextMessage)
    try:
        assert_type(await policy([typed, ThoughtEvent(source="a", content="Hm"), Note(source="a")]), StopMessage | None)
    except TerminatedException:
        policy.reset()
    if other.terminated or await (other | policy)([]):
        await other.reset()
    async with Run(policy, "Go") as run:
        await run.add_response(tool_calls=[FunctionCall("1", "{}", "search")], usage=RequestUsage(1, 2))
        assert_type(run.progress(), Progress)
        assert_type(run.last_stop, StopRecord | None)
        if run.last_stop is not None:
            assert_type(run.last_stop[other], Firing)
    assert_type(await Budget(100).status(), BudgetStatus)
    assert_type(policy.dump_component(), ComponentModel)
    assert_type(replay(policy, []), Replay)


async def wrong(policy: TerminationCondition, run: Run) -> None:
    ExternalTermination().sett()  # wrong
    n: int = policy  # wrong
    MaxMessageTermination("ten")  # wrong
    MaxMessageTermination(n, include_events=True)  # wrong
    BudgetTermination(100)  # wrong
    Run("nonsense")  # wrong
    replay("nonsense", [])  # wrong
    print(policy | "APPROVE")  # wrong
    policy.progress().condition.sett()  # wrong
    TextMessage(source="a", content=1)  # wrong
    TextMessage(content="No source")  # wrong
    ThoughtEvent(source="a", content=1)  # wrong
    await policy(["Hello"])  # wrong
    await run.add_usage((1, 2))  # wrong
