"""What the frameworks and SDKs save: typed answers, conversations, and things that are no whole run."""

import json
from datetime import timedelta

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen.testing import replay, replay_all
from support import needs

LIMIT = sw.MaxMessageTermination(3)
TASK = {"role": "user", "content": "Go."}
ANSWER = {"role": "assistant", "content": "Done."}


class Review(BaseModel):
    verdict: str


@needs("pydantic_ai")
@pytest.mark.parametrize("name", ["final_result", "review"])
@pytest.mark.parametrize("verdict", ["APPROVE", "REJECT"])
async def test_a_typed_verdict_of_pydantic_ai(name, verdict):
    from pydantic_ai import Agent, ToolOutput
    from pydantic_ai.messages import ModelResponse, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    model = FunctionModel(lambda *_: ModelResponse([ToolCallPart(name, {"verdict": verdict})]))
    result = await Agent(model, output_type=ToolOutput(Review, name=name)).run("Go.")
    index = replay(sw.KeywordTermination("APPROVE"), result.all_messages_json()).index
    assert index == (2 if verdict == "APPROVE" else None)
    with pytest.raises(TypeError, match=r"result\.all_messages\(\)"):
        replay(LIMIT, result)


@needs("langchain")
async def test_a_typed_verdict_of_langchain():
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.load import dumps
    from langchain_core.messages import AIMessage

    class Model(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    invalid, valid = {"wrong": "APPROVE"}, {"verdict": "APPROVE"}
    replies = (AIMessage("", tool_calls=[{"name": "Review", "args": a, "id": str(a)}]) for a in (invalid, valid))
    agent = create_agent(Model(messages=replies), response_format=ToolStrategy(Review))
    state = await agent.ainvoke({"messages": "Go"})
    assert replay(sw.KeywordTermination("APPROVE"), dumps(state)).index == 4


@needs("pydantic_ai")
async def test_each_run_of_a_conversation_has_a_fresh_policy():
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    steps, history = iter("a" + "wwa" + "a" + "wa"), []

    def respond(*_):
        part = TextPart("Done.") if next(steps) == "a" else ToolCallPart("work", {})
        return ModelResponse([part], usage=RequestUsage(input_tokens=90, output_tokens=10))

    def work() -> str:
        return "Worked."

    agent = Agent(FunctionModel(respond), tools=[work])
    for day in range(4):
        result = await agent.run("Go.", message_history=history)
        for message in result.new_messages():
            for dated in (message, *message.parts):
                if getattr(dated, "timestamp", None):
                    dated.timestamp += timedelta(days=day)
        history = result.all_messages()
    assert not replay(sw.MaxMessageTermination(5) | sw.TimeoutTermination(3600), history).stopped
    result = replay(sw.FunctionCallTermination("work"), history)
    assert (result.index, result.messages, result.messages_saved, result.tokens_saved) == (4, 14, 3 + 1, 200 + 100)
    assert replay(sw.MaxMessageTermination(0), history).messages_saved == 14


def test_a_conversation_that_names_no_runs_is_one_and_warns_of_a_late_stop():
    assert replay(sw.MaxMessageTermination(2), [TASK, ANSWER] * 3).index == 1
    with pytest.warns(sw.StopwhenWarning, match="replayed as one run"):
        assert replay(sw.MaxMessageTermination(4), [TASK, ANSWER] * 3).index == 3


def test_whole_responses():
    def response(item):
        return {"object": "response", "output": [item], "usage": {"input_tokens": 90, "output_tokens": 10}}

    history = [
        TASK,
        response({"type": "function_call", "call_id": "1", "name": "work", "arguments": "{}"}),
        {"type": "function_call_output", "call_id": "1", "output": "Worked."},
        response({"type": "message", "content": [{"type": "output_text", "text": "Done."}]}),
    ]
    result = replay(sw.FunctionCallTermination("work"), history)
    assert (result.index, result.tokens_saved) == (2, 100)
    assert replay(sw.TextMentionTermination("Done"), history[1:]).index == 2


def test_tool_calls_without_any_result_warn_unless_the_run_ends_there():
    call = {"id": "1", "type": "function", "function": {"name": "work", "arguments": "{}"}}
    completion = {"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}
    assert not replay(LIMIT, [TASK, completion]).stopped
    with pytest.warns(sw.StopwhenWarning, match="none of their results"):
        replay(LIMIT, [completion] * 2)


@needs("agents")
async def test_the_agents_sdks_own_records_point_to_the_input_list():
    from agents import Agent, RunConfig, Runner
    from agents.testing import ScriptedModel, assistant_message
    from pydantic_core import to_jsonable_python

    agent = Agent(name="a", model=ScriptedModel([[assistant_message("Done.")]]))
    result = await Runner.run(agent, "Go.", run_config=RunConfig(tracing_disabled=True))
    for record in (result, result.new_items, result.raw_responses, to_jsonable_python(result.raw_responses)):
        with pytest.raises(TypeError, match=r"result\.to_input_list\(\)"):
            replay(LIMIT, record)
    assert replay(sw.TextMentionTermination("Done"), result.to_input_list()).index == 1


@pytest.mark.parametrize(
    ("run", "text"),
    [
        ([TASK, {"role": "assistant", "content": ["TextBlock(text='Hi', type='text')"]}], r"\[1\] .*default=str"),
        ([TASK, "ChatCompletionMessage(content='Hi', role='assistant')"], r"\[1\] .*default=str"),
        ({"messages": ["content='Go.' additional_kwargs={}"]}, r"\[0\] .*default=str"),
        ({"type": "AssistantAgentState", "llm_context": {"messages": []}}, "state of one AutoGen agent"),
        ([[TASK], [TASK]], "^run 2: this is a further whole run"),
    ],
)
def test_what_is_no_run_is_refused_with_the_cause(run, text):
    for form in (run, json.dumps(run)):
        with pytest.raises((ValueError, TypeError), match=text):
            replay(LIMIT, form)


@pytest.mark.parametrize("function", [replay, replay_all])
def test_a_policy_as_text_points_to_parse_policy(function):
    with pytest.raises(TypeError, match="parse_policy"):
        function("LoopTermination()", [TASK])
