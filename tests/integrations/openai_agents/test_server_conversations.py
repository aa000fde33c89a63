"""A conversation that the provider keeps goes on after a stop."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import stopwhen as sw
from support import NOTHING_MAY_SKIP

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agents")

import agents
import openai

from stopwhen.integrations.openai_agents import TerminationRunner, _server
from support.drivers.openai_agents import run_in

pytestmark = pytest.mark.parametrize("mode", ["plain", "stream"])


class Keeper(BaseHTTPRequestHandler):
    """Asks for two tools in its first response, and as OpenAI does, refuses to go on until each has a result."""

    def do_POST(self):
        request, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        results = {item["call_id"]: item["output"] for item in request["input"] if "output" in item}
        if missing := [call for call in server.open_calls if call not in results]:
            return self.send(400, {"error": {"message": f"No tool output found for function call {missing[0]}."}})
        server.accepted.append(results)
        server.open_calls = ["call_a", "call_b"] if len(server.accepted) == 1 else []
        calls = [
            {"type": "function_call", "call_id": one, "name": "ping", "arguments": "{}"} for one in server.open_calls
        ]
        text = [{"type": "output_text", "text": "Done", "annotations": []}]
        output = calls or [
            {"type": "message", "id": "msg", "role": "assistant", "content": text, "status": "completed"}
        ]
        response = {"id": f"resp_{server.server_port}_{len(server.accepted)}", "status": "completed", "output": output}
        self.send(200, {"type": "response.completed", "response": response} if request.get("stream") else response)

    def send(self, status, body):
        is_event = "response" in body
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if is_event else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {json.dumps(body)}\n\n" if is_event else json.dumps(body)).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
async def served():
    """Give an agent, and the tool results in each request that its provider has accepted."""
    _server._unsent.clear()
    with ThreadingHTTPServer(("127.0.0.1", 0), Keeper) as server:
        server.accepted, server.open_calls = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{server.server_port}", api_key="unused") as client:
            tool = agents.function_tool(lambda: "pong", name_override="ping")
            yield agents.Agent("a", model=agents.OpenAIResponsesModel("gpt-4o", client), tools=[tool]), server.accepted
        server.shutdown()


def runner(messages):
    return TerminationRunner(sw.MaxMessageTermination(messages))


@pytest.mark.parametrize("by", ["previous_response_id", "conversation_id"])
@pytest.mark.parametrize("how", ["same process", "another process", "the app sends the results"])
async def test_the_next_message_is_accepted(mode, served, by, how):
    agent, accepted = served
    options = {"conversation_id": "conv_1"} if by == "conversation_id" else {}
    first = await run_in(mode, runner(2), agent, "Go.", **options)
    if how == "another process":
        _server._unsent.clear()
    results = first.to_input_list()[-2:] if how == "the app sends the results" else []
    options = options or {"previous_response_id": first.last_response_id}
    second = await run_in(mode, runner(9), agent, [*results, {"role": "user", "content": "And now?"}], **options)
    assert second.final_output == "Done" and list(accepted[1]) == ["call_a", "call_b"]
    assert all("was not kept" in text if how == "another process" else text == "pong" for text in accepted[1].values())


async def test_a_stop_before_the_first_call_keeps_the_conversations_place(mode, served):
    result = await run_in(mode, runner(1), served[0], "Go.", previous_response_id="resp_earlier")
    assert result.last_response_id == "resp_earlier" and served[1] == []
