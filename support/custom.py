"""One custom condition in each style that people write. Each fires with "saw stop" on the text "stop"."""

import anyio
from pydantic import BaseModel

import stopwhen as sw
from stopwhen.base import Component, TerminatedException, TerminationCondition
from stopwhen.conditions import TextMentionTermination
from stopwhen.messages import StopMessage, ToolCallRequestEvent, text_of


def saw_stop(messages):
    return "saw stop" if any(text_of(message) == "stop" for message in messages) else None


class PlainCheck(TerminationCondition):
    def check(self, messages):
        return saw_stop(messages)


class AsyncCheck(TerminationCondition):
    def __init__(self):
        super().__init__()

    async def check(self, messages):
        await anyio.lowlevel.checkpoint()
        return saw_stop(messages)


class GuideForm(TerminationCondition):
    def __init__(self):
        self.seen = 0

    async def check(self, messages):
        self.seen += len(messages)
        return saw_stop(messages)

    def reset(self):
        self.seen = 0

    @property
    def terminated(self):
        return False


class AutoGenForm(TerminationCondition):
    def __init__(self):
        self._terminated = False

    @property
    def terminated(self):
        return self._terminated

    async def __call__(self, messages):
        if self._terminated:
            raise TerminatedException("already")
        if saw_stop(messages):
            self._terminated = True
            return StopMessage(content="saw stop", source="AutoGenForm")
        return None

    async def reset(self):
        self._terminated = False


class WordConfig(BaseModel):
    word: str


class WithComponent(AutoGenForm, Component[WordConfig]):
    component_config_schema = WordConfig

    def __init__(self, word="stop"):
        self._terminated = False
        self.word = word

    def _to_config(self):
        return WordConfig(word=self.word)

    @classmethod
    def _from_config(cls, config):
        return cls(config.word)


class ExtendsCall(TextMentionTermination):
    def __init__(self):
        super().__init__("stop")

    async def __call__(self, messages):
        stop = await super().__call__(messages)
        return stop and StopMessage(content=f"saw {self._termination_text}", source=stop.source)


class ExtendsCheck(TextMentionTermination):
    def __init__(self):
        self._termination_text = "stop"

    async def check(self, messages):
        return await super().check(messages) and "saw stop"


class _Mixin:
    async def check(self, messages):
        return saw_stop(messages)

    def reset(self):
        pass


class FromMixin(_Mixin, TerminationCondition):
    pass


STYLES = [PlainCheck, AsyncCheck, GuideForm, AutoGenForm, WithComponent, ExtendsCall, ExtendsCheck, FromMixin]


def never():
    """A limit that no test reaches."""
    return sw.MaxMessageTermination(99)


def veto():
    """Stops a run before any tool starts."""
    condition = sw.FunctionalTermination(lambda batch: any(isinstance(m, ToolCallRequestEvent) for m in batch))
    condition.mid_turn = True
    return condition
