import asyncio
import json

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.anthropic import AnthropicChatCompletionClient

import stopwhen as sw
from support.agents import HangsOnce, Veto, run_until
from support.openai_server import Handler, OpenAIServer
from support.scripted import Scripted


def blocks(message, kind):
    return [block for block in message["content"] if isinstance(block, dict) and block["type"] == kind]


class Messages(Handler):
    """Anthropic's Messages API, with its rules for tool results and thinking."""

    def fault_in(self, request):
        waiting = set()
        for message in request["messages"]:
            if waiting != {block["tool_use_id"] for block in blocks(message, "tool_result")}:
                return "each tool_use needs its tool_result in the next message"
            if not message["content"] or any(not block.get("signature") for block in blocks(message, "thinking")):
                return "empty content, or thinking without a signature"
            waiting = {block["id"] for block in blocks(message, "tool_use")}
        last = request["messages"][-1]
        if waiting or last["role"] != "user":
            return "the conversation must end with a user message"
        if "thinking" in request and blocks(last, "tool_result") and not blocks(request["messages"][-2], "thinking"):
            return "a final assistant message must start with a thinking block"
        return None

    def answer(self, request, step, number):
        content = [{"type": "thinking", "thinking": "hmm", "signature": "signed"}] if "thinking" in request else []
        if isinstance(step, dict):
            content.append({"type": "tool_use", "id": f"toolu_{number}", "name": step["tool"], "input": {}})
        else:
            content.append({"type": "text", "text": step})
        usage = {"input_tokens": 60, "output_tokens": 40}
        reply = {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "usage": usage,
        }
        ending = {"stop_reason": "tool_use" if isinstance(step, dict) else "end_turn"}
        if not request.get("stream"):
            return self.hang() if step == "HANG" else self.send_json(200, {**reply, "content": content, **ending})

        def send(kind, **fields):
            self.wfile.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        send("message_start", message={**reply, "content": []})
        for index, block in enumerate(content):
            kind = block["type"]
            if kind == "tool_use":
                start, delta = block, {"type": "input_json_delta", "partial_json": "{}"}
            else:
                start, delta = {**block, kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
            send("content_block_start", index=index, content_block=start)
            send("content_block_delta", index=index, delta=delta)
            if step == "HANG":
                return self.hang()
            send("content_block_stop", index=index)
        send("message_delta", delta=ending, usage=usage)
        return send("message_stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("cut", ["model", "tool", "veto"])
@pytest.mark.parametrize("next_task", [None, "Go on."])
async def test_a_cut_history_is_accepted(stream, thinking, cut, next_task):
    hang, button = HangsOnce(), sw.ExternalTermination()
    with OpenAIServer("HANG" if cut == "model" else {"tool": "slow"}, "done", handler=Messages) as server:
        client = AnthropicChatCompletionClient(
            model="claude-sonnet-4-6",
            base_url=server.url,
            api_key="none",
            model_info={**Scripted().model_info, "structured_output": False},
            **({"thinking": {"type": "enabled", "budget_tokens": 1024}} if thinking else {}),
        )
        worker = AssistantAgent("a", client, tools=[hang.tool()], model_client_stream=stream)
        policy = (Veto() if cut == "veto" else button) | sw.TextMessageTermination("a")
        team = sw.supervise(RoundRobinGroupChat([worker], termination_condition=policy))
        if cut == "model":
            run = asyncio.ensure_future(team.run(task="go"))
            await asyncio.to_thread(server.hanging.wait, 60)
            button.set()
            await run
        else:
            await run_until(team, hang.hanging, button.set)
        assert (await team.run(task=next_task)).messages[-1].content == "done"
        assert (len(server.requests), server.rejected, "thinking" in server.requests[-1]) == (2, 0, thinking)
        await client.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("style", [{}, {"max_tool_iterations": 9}, {"reflect_on_tool_use": True}], ids=str)
async def test_a_last_call_is_accepted(stream, thinking, style):
    async def work() -> str:
        return "worked"

    with OpenAIServer({"tool": "work"}, "done", handler=Messages) as server:
        client = AnthropicChatCompletionClient(
            model="claude-sonnet-4-6",
            base_url=server.url,
            api_key="none",
            model_info={**Scripted().model_info, "structured_output": False},
            **({"thinking": {"type": "enabled", "budget_tokens": 1024}} if thinking else {}),
        )
        worker = AssistantAgent("a", client, tools=[work], system_message="Work.", model_client_stream=stream, **style)
        policy = sw.MaxToolCallTermination(1).wrap_up("Answer now.")
        team = sw.supervise(RoundRobinGroupChat([worker], termination_condition=policy))
        assert (await team.run(task="go")).messages[-1].content == "done" and team.last_stop.wrapped_up
        last = server.requests[-1]
        assert (last["system"], last["tool_choice"], server.rejected) == ("Work.\n\nAnswer now.", {"type": "none"}, 0)
        await client.close()
