"""A scripted model that belongs to no framework."""

import asyncio
import itertools
from dataclasses import dataclass, field

MODEL_NAME = "gpt-4o"
TOKENS = (60, 40)
_call_ids = itertools.count()


@dataclass
class Call:
    """A call of a tool. Tools take no arguments."""

    name: str
    id: str = ""


@dataclass
class Reply:
    text: str = ""
    calls: list[Call] = field(default_factory=list)


@dataclass
class Request:
    """What a framework sent to its model."""

    task: str  # the latest user message
    texts: list[str]  # the text of every message and tool result
    unanswered: set[str]  # the ids of tool calls without a result


class Model:
    """Gives its steps in order, then repeats the last. A step is text, a Call, a Reply, an error or a function."""

    def __init__(self, *steps):
        self.steps, self.requests = steps, []

    def _begin(self, request):
        assert not request.unanswered, "a real API rejects a tool call without a result"
        self.requests.append(request)
        step = self.steps[min(len(self.requests), len(self.steps)) - 1]
        return step(request) if callable(step) else step

    def _finish(self, step):
        if isinstance(step, Exception):
            raise step
        reply = Reply(step) if isinstance(step, str) else Reply(calls=[step]) if isinstance(step, Call) else step
        return Reply(reply.text, [Call(call.name, f"call_{next(_call_ids)}") for call in reply.calls])

    async def reply(self, request):
        step = self._begin(request)
        return self._finish(await step if asyncio.iscoroutine(step) else step)

    def reply_blocking(self, request):
        step = self._begin(request)
        return self._finish(asyncio.run(step) if asyncio.iscoroutine(step) else step)
