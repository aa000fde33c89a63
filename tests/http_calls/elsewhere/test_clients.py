"""`stop_when` over the clients of Cohere, DashScope, Groq and Ollama, and over smolagents."""

import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1")

import cohere
import dashscope
import groq
import ollama
import pytest
import smolagents

import stopwhen as sw
from support.server import Raw, Server, call

# These clients have no way to be closed.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
HELLO = [{"role": "user", "content": "Hello"}]
TOKENS = {"input_tokens": 60, "output_tokens": 40}
SAID = {"role": "assistant", "content": "Fine."}
ANSWERS = {
    "chat": {"model": "m", "message": SAID, "done": True, "prompt_eval_count": 60, "eval_count": 40},
    "generation": {"output": {"choices": [{"finish_reason": "stop", "message": SAID}]}, "usage": TOKENS},
}
COHERE = {"id": "1", "finish_reason": "COMPLETE", "message": {"role": "assistant"}, "usage": {"billed_units": TOKENS}}


def answer(request):
    return Raw(COHERE if request.path == "/v2/chat" else ANSWERS[request.path.rpartition("/")[2]])


def ask_dashscope(server):
    dashscope.base_http_api_url = f"{server.root}/api/v1"
    return dashscope.Generation.call(model="qwen-plus", messages=HELLO, api_key="unused")


CLIENTS = {
    "cohere": lambda server: cohere.ClientV2("unused", base_url=server.root).chat(model="m", messages=HELLO),
    "dashscope": ask_dashscope,
    "groq": lambda server: groq.Groq(api_key="unused", base_url=server.root).chat.completions.create(
        model="m", messages=HELLO
    ),
    "ollama": lambda server: ollama.Client(server.root).chat("m", HELLO),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_limit_holds_and_the_refusal_is_not_retried(client, monkeypatch):
    with Server("Fine.", other=answer) as server, sw.stop_when(sw.TokenUsageTermination(200)) as handle:
        CLIENTS[client](server)
        CLIENTS[client](server)
        monkeypatch.setattr("time.sleep", pytest.fail)
        with pytest.raises(sw.Interrupted):
            CLIENTS[client](server)
    assert server.calls == 2 and (handle.usage.total_tokens, handle.usage.estimated) == (200, False)


def look(query: str) -> str:
    """Look something up.

    Args:
        query: What to look for.
    """
    return "Nothing."


@pytest.mark.parametrize(("policy", "calls"), [(sw.MaxToolCallTermination(3), 3), (sw.LoopTermination(), 4)], ids=repr)
def test_smolagents_sends_results_as_text(policy, calls):
    with Server(call("look", query="rain")) as server:
        model = smolagents.OpenAIServerModel("gpt-4o", api_base=server.url, api_key="unused")
        agent = smolagents.ToolCallingAgent([smolagents.tool(look)], model, verbosity_level=-1)
        with pytest.raises(sw.Interrupted), sw.stop_when(policy):
            agent.run("Will it rain?")
    assert server.calls == calls
