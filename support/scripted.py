"""A scripted AutoGen model client, and real teams of every type around it."""

import asyncio
import itertools
import json
from dataclasses import dataclass, field

from autogen_agentchat import teams
from autogen_agentchat.agents import AssistantAgent
from autogen_core import FunctionCall
from autogen_core.models import (
    AssistantMessage,
    ChatCompletionClient,
    CreateResult,
    FunctionExecutionResultMessage,
    RequestUsage,
)

TEAM_TYPES = ["round_robin", "selector", "swarm", "magentic", "graph"]
HANG = object()
_call_ids = itertools.count()


@dataclass
class Call:
    name: str
    arguments: dict = field(default_factory=dict)


def unanswered_calls(messages):
    asked = set()
    for message in messages:
        if isinstance(message, AssistantMessage) and isinstance(message.content, list):
            asked |= {call.id for call in message.content}
        elif isinstance(message, FunctionExecutionResultMessage):
            asked -= {result.call_id for result in message.content}
    return asked


class Scripted(ChatCompletionClient):
    """Gives its steps in order, then repeats the last. A step is text, Call(s), HANG, an error or a function."""

    def __init__(self, *steps, tokens=(60, 40), model=None, cycle=False):
        self.steps, self.tokens, self.cycle = steps or ("ok",), tokens, cycle
        self.started = self.finished = 0
        self.requests = []
        self.hanging = asyncio.Event()
        if model:
            self._create_args = {"model": model}

    async def create(self, messages, **options):
        assert not unanswered_calls(messages), "a real API rejects a tool call without a result"
        self.requests.append(list(messages))
        step = self.steps[self.started % len(self.steps) if self.cycle else min(self.started, len(self.steps) - 1)]
        self.started += 1
        if callable(step):
            step = step(messages)
            step = await step if asyncio.iscoroutine(step) else step
        if step is HANG:
            self.hanging.set()
            await asyncio.Event().wait()
        if isinstance(step, Exception):
            raise step
        if not isinstance(step, str):
            calls = step if isinstance(step, list) else [step]
            step = [FunctionCall(f"call_{next(_call_ids)}", json.dumps(call.arguments), call.name) for call in calls]
        self.finished += 1
        return CreateResult(finish_reason="stop", content=step, usage=RequestUsage(*self.tokens), cached=False)

    async def create_stream(self, messages, **options):
        result = await self.create(messages, **options)
        if isinstance(result.content, str):
            yield result.content
        yield result

    async def close(self):
        pass

    def actual_usage(self):
        return RequestUsage(0, 0)

    total_usage = actual_usage

    def count_tokens(self, messages, **options):
        return 0

    remaining_tokens = count_tokens

    @property
    def model_info(self):
        return {"vision": True, "function_calling": True, "json_output": True, "family": "unknown"}

    capabilities = model_info


def agent(name, *steps, **options):
    return AssistantAgent(name, Scripted(*steps), **options)


def ledger(speaker, done=False):
    answers = {
        "is_request_satisfied": done,
        "is_progress_being_made": True,
        "is_in_loop": False,
        "instruction_or_question": "Go on.",
        "next_speaker": speaker,
    }
    return json.dumps({key: {"reason": "scripted", "answer": answer} for key, answer in answers.items()})


def manager_script(kind, names):
    """What the selector or orchestrator says so that the agents take turns."""
    speakers = itertools.cycle(names)
    if kind == "selector":
        return lambda messages: next(speakers)
    return lambda messages: ledger(next(speakers)) if "next_speaker" in messages[-1].content else "A plan."


def build_team(kind, agents, policy, manager=None, **options):
    """A team that runs until `policy` stops it."""
    names = [member.name for member in agents]
    options["termination_condition"] = policy
    if kind == "round_robin":
        return teams.RoundRobinGroupChat(agents, **options)
    if kind == "swarm":
        return teams.Swarm(agents, **options)
    if kind == "graph":
        builder = teams.DiGraphBuilder()
        for member in agents:
            builder.add_node(member)
        for source, target in zip(names, names[1:] + names[:1], strict=True):
            builder.add_edge(source, target, condition=lambda message: True)
        never_reached = agent("exit")  # AutoGen wants a node with no way out
        builder.add_node(never_reached).add_edge(names[-1], never_reached, condition=lambda message: False)
        return teams.GraphFlow([*agents, never_reached], builder.set_entry_point(names[0]).build(), **options)
    manager = manager or Scripted(manager_script(kind, names))
    if kind == "selector":
        return teams.SelectorGroupChat(agents, manager, allow_repeated_speaker=True, **options)
    return teams.MagenticOneGroupChat(agents, manager, max_turns=None, **options)
