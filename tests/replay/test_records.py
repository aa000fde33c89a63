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


CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
#: The task, a call of `find` and its result.
STEPS = {
    "Gemini": [
        {"role": "user", "parts": [{"text": "Go."}]},
        {"role": "model", "parts": [{"function_call": {"name": "find", "args": {}}, "text": None}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": {"result": "Nothing"}}}]},
    ],
    "Bedrock": [
        {"role": "user", "content": [{"text": "Go."}]},
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "1", "name": "find", "input": {}}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": [{"text": "Nothing"}]}}]},
    ],
    "Agent Framework": [
        {"type": "message", "role": "user", "contents": [{"type": "text", "text": "Go."}]},
        {"role": "assistant", "contents": [{"type": "function_call", "call_id": "1", "name": "find"}]},
        {"role": "tool", "contents": [{"type": "function_result", "call_id": "1", "result": "Nothing"}]},
    ],
    "AG2": [
        {**TASK, "name": "admin"},
        {"role": "assistant", "name": "a", "content": "None", "tool_calls": [CALL]},
        {"role": "tool", "content": "", "tool_responses": [{"tool_call_id": "1", "content": "Nothing"}]},
    ],
    "a result whose id has another key": [
        TASK,
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_ids": ["1"], "content": "Nothing"},
    ],
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("key", ["messages", "traj"])
def test_calls_and_results_are_read_under_any_key(name, key):
    task, *step = STEPS[name]
    run = json.dumps({"id": 7, "tags": ["x"], key: [task, *step * 3]})
    assert replay(sw.MaxToolCallTermination(2, tools="find"), run).index == 4
    assert replay(sw.TextMentionTermination("Nothing"), run).index == 2


def test_named_speakers_keep_their_names():
    log = [{"role": "user", "name": name, "content": "APPROVE"} for name in ("admin", "writer", "critic", "writer")]
    assert [replay(sw.KeywordTermination("APPROVE", sources=by), log).index for by in (None, "critic")] == [1, 2]


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"role": "assistant", "content": [{"type": "tool_call"}]}, r"chat message, but content\[0\] .*'tool_call'"),
        ({"role": "assistant", "content": [{"type": "text", "value": "Hi"}]}, r"content\[0\] lacks 'text'"),
        ({"role": "assistant", "text": "Hi"}, "lacks 'content'"),
        ({"role": "assistant", "content": None, "text": "Hi"}, "its text is under 'text'"),
        ({"role": "assistant", "content": "", "toolCalls": [CALL]}, "under 'toolCalls'"),
        ({"role": "assistant", "tool_calls": [{**CALL, "result": "No"}]}, "has its result under 'result'"),
        ({"role": "model", "parts": [{"mystery": 1}]}, r"Gemini content, but parts\[0\] has the fields"),
        ({"role": "assistant", "contents": [{"type": "mystery"}]}, r"Agent Framework message, but contents\[0\]"),
        ({"type": "ai", "content": [{"type": "mystery"}]}, r"LangChain message, but content\[0\]"),
        ({"role": "assistant", "parts": [{"type": "text", "content": "Hi"}]}, "OpenTelemetry"),
        ({"from": "gpt", "value": "Hi"}, "ShareGPT"),
        ({"type": "assistant", "message": ANSWER}, "a message under 'message'"),
        ({"role": "critic", "content": "Hi"}, "its role is 'critic'"),
    ],
)
def test_what_is_not_understood_is_refused_with_its_position(message, text):
    with pytest.raises(ValueError, match=rf"^messages\[1\] .*{text}"):
        replay(LIMIT, [TASK, message])


def test_two_lists_of_messages_and_results_of_no_call_are_refused():
    with pytest.raises(ValueError, match=r"each of the keys \['chosen', 'rejected'\]"):
        replay(LIMIT, {"chosen": [TASK], "rejected": [TASK]})
    with pytest.raises(ValueError, match=r"messages\[2\] is a tool result, but"):
        replay(LIMIT, [TASK, STEPS["AG2"][1], {"role": "tool", "tool_call_id": "other", "content": "No"}])


def test_a_late_stop_warns_after_a_typed_answer_too():
    with pytest.warns(sw.StopwhenWarning, match="replayed as one run"):
        replay(LIMIT, STEPS["Bedrock"] * 2)


def test_a_reply_under_a_second_key_warns():
    with pytest.warns(sw.StopwhenWarning, match=r"also has messages under \['response'\]"):
        replay(LIMIT, {"messages": [TASK], "response": {"choices": [{"message": ANSWER}]}})


def test_geminis_chunks_are_one_reply_and_its_usage_may_be_in_snake_case():
    chunks = [{"role": "model", "parts": [{"text": text}]} for text in ("I cannot ", "APPROVE", " this.")]
    assert not replay(sw.KeywordTermination("APPROVE") | LIMIT, [STEPS["Gemini"][0], *chunks]).stopped
    response = {"candidates": [{"content": chunks[0]}], "usage_metadata": {"prompt_token_count": 100}}
    assert replay(sw.TokenUsageTermination(100), [response] * 3).tokens_saved == 200
