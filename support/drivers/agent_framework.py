from importlib.util import find_spec

from agent_framework import (
    Agent,
    AgentMiddleware,
    AgentResponse,
    BaseChatClient,
    ChatMiddleware,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationLayer,
    FunctionMiddleware,
    Message,
    ResponseStream,
)
from agent_framework_orchestrations import GroupChatBuilder, HandoffAgentUserRequest, HandoffBuilder

from stopwhen.integrations.agent_framework import TerminationMiddleware, with_termination

from . import EMPTY, MODEL_NAME, TOKENS, Driver, Outcome, Request
from ._over_http import url_of

USAGE = {"input_token_count": TOKENS[0], "output_token_count": TOKENS[1]}


def texts_of(messages):
    contents = [content for message in messages for content in message.contents]
    return [c.text if c.type == "text" else c.result for c in contents if c.type in ("text", "function_result")]


def cut_texts_of(messages):
    contents = [content for message in messages for content in message.contents]
    return [content.text for content in contents if content.additional_properties.get("stopwhen_cut") == "true"]


def unanswered_in(messages):
    contents = [content for message in messages for content in message.contents]
    calls, results = ([c.call_id for c in contents if c.type == kind] for kind in ("function_call", "function_result"))
    assert len(results) == len(set(results)), "a real API rejects a call that is answered twice"
    return set(calls) - set(results)


class Client(FunctionInvocationLayer, ChatMiddlewareLayer, BaseChatClient):
    """The layers of a real client, over a scripted model."""

    def __init__(self, script, **limits):
        super().__init__(function_invocation_configuration={"max_iterations": 1000, **limits})
        self.script = script

    async def contents(self, messages, options):
        task = next((message.text for message in reversed(messages) if message.role == "user"), "")
        reply = await self.script.reply(Request(task, texts_of(messages), unanswered_in(messages)))
        calls = [Content.from_function_call(call.id, call.name, arguments="{}") for call in reply.calls]
        return [Content.from_text(reply.text), *calls] if reply.text else calls

    async def respond(self, messages, options):
        message = Message("assistant", await self.contents(messages, options))
        return ChatResponse(messages=[message], usage_details=dict(USAGE), model=MODEL_NAME)

    async def updates(self, messages, options):
        for content in [*await self.contents(messages, options), Content.from_usage(dict(USAGE))]:
            yield ChatResponseUpdate(role="assistant", contents=[content], model=MODEL_NAME)

    def _inner_get_response(self, *, messages, stream, options, **kwargs):
        if stream:
            return ResponseStream(self.updates(messages, options), finalizer=ChatResponse.from_updates)
        return self.respond(messages, options)


async def finish(runnable, mode, *arguments, **options):
    """Run an agent or a workflow to its result."""
    if mode == "plain":
        return await runnable.run(*arguments, **options)
    return await runnable.run(*arguments, stream=True, **options).get_final_response()


def output_messages(result):
    outputs = result.get_outputs()
    if all(isinstance(output, AgentResponse) for output in outputs):
        return [message for output in outputs for message in output.messages]
    return AgentResponse.from_updates(outputs).messages


def answer(result, text):
    """The responses that continue a handoff workflow."""
    (request,) = result.get_request_info_events()
    return {request.request_id: HandoffAgentUserRequest.create_response(text)}


async def pass_on(self, context, call_next):
    await call_next()


EMPTY_HOOKS = [
    type("Empty", (kind,), {"process": pass_on})() for kind in (AgentMiddleware, ChatMiddleware, FunctionMiddleware)
]


class OneAgent(Driver):
    modes = cuts_model_in = cuts_tool_in = ("plain", "stream")

    def __init__(self, policy, model, tools=()):
        super().__init__(policy, model, tools)
        self.agent = Agent(self.make_client(), name="assistant", tools=list(tools), **self.agent_options())

    def make_client(self):
        return Client(self.model)

    def agent_options(self):
        if self.policy is EMPTY:
            return {"middleware": EMPTY_HOOKS}
        return {} if self.policy is None else {"middleware": [TerminationMiddleware(self.policy)]}

    async def run(self, task, mode, after=None):
        session = after.state if after else self.agent.create_session()
        response = await finish(self.agent, mode, task, session=session)
        return Outcome(texts_of(response.messages), unanswered_in(response.messages), session)


class AgentFramework(OneAgent):
    async def with_history(self, count):
        session = self.agent.create_session()
        earlier = [Message(("user", "assistant")[index % 2], ["earlier"]) for index in range(count)]
        session.state["in_memory"] = {"messages": earlier}
        return Outcome([], set(), session)


class AgentFrameworkOnOpenAI(OneAgent):
    def make_client(self):
        from agent_framework_openai import OpenAIChatCompletionClient
        from openai import AsyncOpenAI, DefaultAsyncHttpxClient

        http = DefaultAsyncHttpxClient(verify=False)  # loading certificates is slow
        client = AsyncOpenAI(base_url=url_of(self.model), api_key="none", max_retries=0, http_client=http)
        return OpenAIChatCompletionClient(MODEL_NAME, async_client=client)


class AgentFrameworkGroupChat(OneAgent):
    """A workflow serves one run at a time, so each conversation builds its own around the one agent."""

    def agent_options(self):
        return {}

    def build(self, builder):
        return builder.build() if self.policy is None else with_termination(builder.build(), self.policy)

    def builder(self):
        return GroupChatBuilder(
            participants=[self.agent],
            selection_func=lambda state: "assistant",
            termination_condition=lambda conversation: conversation[-1].role == "assistant",
            output_from="all",
        )

    async def run(self, task, mode, after=None):
        workflow = after.state if after else self.build(self.builder())
        messages = output_messages(await finish(workflow, mode, task))
        return Outcome(texts_of(messages), unanswered_in(messages), workflow)


class AgentFrameworkHandoff(AgentFrameworkGroupChat):
    def agent_options(self):
        return {"require_per_service_call_history_persistence": True}

    def builder(self):
        other = Agent(Client(self.model), name="other", **self.agent_options())
        return HandoffBuilder(participants=[self.agent, other]).with_start_agent(self.agent)

    async def run(self, task, mode, after=None):
        workflow, last = after.state if after else (self.build(self.builder()), None)
        result = await finish(workflow, mode, **({"responses": answer(last, task)} if after else {"message": task}))
        messages = output_messages(result)
        return Outcome(texts_of(messages), unanswered_in(messages), (workflow, result))


DRIVERS = [AgentFramework, AgentFrameworkGroupChat, AgentFrameworkHandoff]
DRIVERS += [AgentFrameworkOnOpenAI] if find_spec("agent_framework_openai") else []
