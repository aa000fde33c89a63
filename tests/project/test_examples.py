import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support import needs, needs_autogen_07
from support.server import Server

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPECTED = {
    "demo.py": [
        "SCRIPTED",
        "STOPPED: Maximum number of messages 3 reached, current message count: 3",
        "STOPPED: Text 'APPROVE' mentioned\n",
        "STOPPED: Text 'APPROVE' mentioned, Maximum number of messages 7 reached, current message count: 7",
        "STOPPED: Timeout of 1 seconds reached",
        "writer: No forecast came",
        "the server billed: 30 calls, 3000 tokens",
        "the server billed: 5 calls, 500 tokens\n  handle.usage:      5 calls, 500 tokens",
    ],
    "custom_condition.py": ["13 words written", "Stopped by the budget: True"],
    "judge.py": ["'No'", "STOPPED: The judge says that the task is done"],
    "progress_bars.py": ["messages |####", "Maximum number of messages 8 reached"],
    "stop_button.py": ["External termination requested"],
    "swarm_handoff.py": ["Handoff to user from refunds detected.", "Text 'DONE' mentioned"],
}
#: One policy in every framework, with a model that calls one tool for ever.
FRAMEWORKS = {
    "own_loop.py": "stopwhen",
    "langchain_agent.py": "langchain",
    "microsoft_agent_framework.py": "agent_framework",
    "openai_agents_sdk.py": "agents",
    "pydantic_ai_agent.py": "pydantic_ai",
}
EXPECTED |= {name: ["Loop detected"] for name in FRAMEWORKS}
REQUIRES = {name: needs(module) for name, module in FRAMEWORKS.items()}


def run(name, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_every_example_is_listed():
    assert {path.name for path in EXAMPLES.glob("*.py")} == {*EXPECTED, "scripted_server.py", "shared_policy.py"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=REQUIRES.get(name, needs_autogen_07)) for name in EXPECTED])
def test_example(name):
    output = run(name)
    for expected in EXPECTED[name]:
        assert expected in output


@needs_autogen_07
@needs("openai")
def test_the_demo_with_a_model_behind_an_api(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with Server.strict("From the server. APPROVE") as server:
        output = run("demo.py", "--model", "local", "--base-url", server.url)
    assert "Model: local" in output and "writer: From the server." in output
    assert {request["model"] for request in server.accepted} == {"local"}


@needs("openai")
def test_the_scripted_server_answers_a_real_client():
    from openai import NotFoundError, OpenAI

    scripted = runpy.run_path(str(EXAMPLES / "scripted_server.py"))
    steps = scripted["ToolCall"]("search", name="rain"), lambda request: request["messages"][0]["content"].upper()
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": "hi"}]}
    with scripted["ScriptedServer"](*steps) as server, OpenAI(base_url=server.url, api_key="unused") as client:
        create = client.chat.completions.create
        assert create(**request).choices[0].message.tool_calls[0].function.arguments == '{"name": "rain"}'
        assert [chunk.choices[0].delta.content for chunk in create(**request, stream=True)] == ["HI"]
        *_, last = create(**request, stream=True, stream_options={"include_usage": True})
        with pytest.raises(NotFoundError):
            client.responses.create(model="gpt-4o", input="hi")
    assert (server.calls, server.tokens, last.usage.total_tokens) == (3, 300, 100)
