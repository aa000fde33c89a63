import os
import warnings

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow
from autogen_core import FunctionCall
from autogen_core.models import CreateResult, RequestUsage, UserMessage
from autogen_ext.models.openai import OpenAIChatCompletionClient
from openai import DefaultAsyncHttpxClient

from stopwhen import supervise
from stopwhen.messages import ToolCallSummaryMessage
from support.scripted import Scripted, agent, unanswered_calls

from . import MODEL_NAME, TOKENS, Driver, Outcome, Request
from ._over_http import url_of


def texts_of(messages):
    parts = [part for m in messages for part in ([m] if isinstance(m.content, str) else m.content)]
    return [part.content for part in parts if hasattr(part, "content")]


class Client(Scripted):
    def __init__(self, model):
        super().__init__(model=MODEL_NAME)
        self.model = model

    async def create(self, messages, **options):
        task = [message.content for message in messages if isinstance(message, UserMessage)][-1]
        reply = await self.model.reply(Request(task, texts_of(messages), unanswered_calls(messages)))
        calls = [FunctionCall(call.id, "{}", call.name) for call in reply.calls]
        thought = reply.text if calls and reply.text else None
        usage = RequestUsage(*TOKENS)
        return CreateResult(
            finish_reason="stop", content=calls or reply.text, thought=thought, usage=usage, cached=False
        )


class SupervisedAutoGen(Driver):
    modes = ("plain", "stream")
    copies_policy = False

    def client(self):
        return Client(self.model)

    def build(self, stream):
        worker = AssistantAgent("assistant", self.client(), tools=list(self.tools), model_client_stream=stream)
        never_reached = agent("exit")
        builder = DiGraphBuilder().add_node(worker).add_node(never_reached).set_entry_point(worker)
        builder.add_edge(worker, worker, condition=lambda message: isinstance(message, ToolCallSummaryMessage))
        builder.add_edge(worker, never_reached, condition=lambda message: False)
        team = GraphFlow([worker, never_reached], builder.build(), termination_condition=self.policy.fresh())
        return worker, supervise(team)

    async def run(self, task, mode, after=None):
        self.streams = mode == "stream"
        worker, team = state = after.state if after else self.build(self.streams)
        result = (
            await team.run(task=task) if mode == "plain" else [item async for item in team.run_stream(task=task)][-1]
        )
        return Outcome(texts_of(result.messages), unanswered_calls(await worker.model_context.get_messages()), state)


def usage_options(streams):
    """Give a client what it needs to report a stream's usage where nothing may ask for that in HTTP."""
    return {"stream_options": {"include_usage": True}} if streams and os.environ.get("STOPWHEN_PATCH") == "0" else {}


class SupervisedAutoGenOverHttp(SupervisedAutoGen):
    def client(self):
        warnings.filterwarnings("ignore", "Resolved model mismatch")  # OpenAI would answer with a dated name
        # Loading certificates is slow.
        http = DefaultAsyncHttpxClient(verify=False)
        return OpenAIChatCompletionClient(
            model=MODEL_NAME,
            base_url=url_of(self.model),
            api_key="none",
            max_retries=0,
            http_client=http,
            **usage_options(self.streams),
        )


DRIVERS = [SupervisedAutoGen, SupervisedAutoGenOverHttp]
