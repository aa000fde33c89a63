from importlib.util import find_spec

from agent_framework import (
    Agent,
    AgentMiddleware,
    AgentResponse,
    AgentSession,
    BaseChatClient,
    ChatMiddleware,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    ContextProvider,
    FunctionInvocationLayer,
    FunctionMiddleware,
    InMemoryHistoryProvider,
    Message,
    ResponseStream,
)
from agent_framework_orchestrations import GroupChatBuilder, HandoffAgentUserRequest, HandoffBuilder

from stopwhen.integrations.agent_framework import TerminationMiddleware, with_termination

from . import ASIDE, EMPTY, MODEL_NAME, TOKENS, Driver, OnServer, Outcome, Request
from ._over_http import sdk_for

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


def real_client(api, name, sdk):
    if api == "anthropic":
        from agent_framework_anthropic import AnthropicClient

        return AnthropicClient(model=name, anthropic_client=sdk)
    if api == "gemini":
        from agent_framework_gemini import GeminiChatClient

        return GeminiChatClient(model=name, client=sdk)
    if api == "bedrock":
        from agent_framework_bedrock import BedrockChatClient

        return BedrockChatClient(model=name, client=sdk, region="us-east-1")
    from agent_framework_openai import OpenAIChatClient, OpenAIChatCompletionClient

    kind = OpenAIChatCompletionClient if api == "chat" else OpenAIChatClient
    return kind(name, async_client=sdk)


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
        return real_client("chat", MODEL_NAME, sdk_for(self.model))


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


class AgentFrameworkOnServer(OnServer):
    def build(self):
        client, tool, ask = real_client(self.api, self.model, self.sdk), self.tool(), self.ask

        class Memory(ContextProvider):
            async def before_run(self, **arguments):
                await ask("before_run")

            async def after_run(self, **arguments):
                await ask("after_run")

        async def around(_, context, call_next):
            await ask(self.place)
            await call_next()
            await ask(self.place)

        async def select(state):
            await ask("selection_func")
            return "assistant"

        if self.place == "subagent":
            tool = Agent(client, name="work", instructions=ASIDE).as_tool()
        kind = {"chat middleware": ChatMiddleware, "agent middleware": AgentMiddleware}.get(self.place)
        middleware = [TerminationMiddleware(self.policy)] * (self.place != "selection_func")
        middleware += [type("Asking", (kind,), {"process": around})()] if kind else []
        options = {"middleware": middleware, "context_providers": [InMemoryHistoryProvider(), Memory("memory")]}
        if self.api == "bedrock":
            options["default_options"] = {"max_tokens": 4096}  # its default would cut a reply before a cap does
        self.agent = Agent(client, name="assistant", tools=[tool], **options)
        self.options, self.messages, self._seen = {"session": self.agent.create_session()}, [], []
        if self.place == "selection_func":
            options = {"termination_condition": lambda said: said[-1].text == "Done", "output_from": "all"}
            workflow = GroupChatBuilder(participants=[self.agent], selection_func=select, **options).build()
            self.agent, self.options = with_termination(workflow, self.policy), {}

    async def kept(self):
        return texts_of(self.options["session"].state["in_memory"]["messages"])

    async def cut_texts(self):
        stored = AgentSession.from_dict(self.options["session"].to_dict()).state["in_memory"]["messages"]
        assert cut_texts_of(stored) == cut_texts_of(self.messages)
        return cut_texts_of(stored)

    def seen(self):
        return "".join(self._seen)

    async def run(self, task):
        if self.streams:
            stream = self.agent.run(task, stream=True, **self.options)
            async for update in stream:
                self._seen.append(update.text if self.options else "")
            result = await stream.get_final_response()
        else:
            result = await self.agent.run(task, **self.options)
        self.messages += [Message("user", [task]), *(result.messages if self.options else output_messages(result))]
        stored = self.options["session"].state.get("in_memory", {}).get("messages", []) if self.options else []
        assert not self.options or [*filter(None, texts_of(stored))] == [*filter(None, texts_of(self.messages))]
        return Outcome(
            list(filter(None, texts_of(self.messages))), unanswered_in(stored) | unanswered_in(self.messages)
        )


ON_SERVER = {"agent_framework": AgentFrameworkOnServer}
DRIVERS = [AgentFramework, AgentFrameworkGroupChat, AgentFrameworkHandoff]
DRIVERS += [AgentFrameworkOnOpenAI] if find_spec("agent_framework_openai") else []
