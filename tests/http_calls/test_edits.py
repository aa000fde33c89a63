"""What we add to a request is in a form that its provider takes, and never fails a call that would have worked."""

import contextlib
import json

import pytest

import stopwhen as sw
from support import needs
from support.server import BindingClaude, Rejection, Server, call, limit_of

pytestmark = needs("httpx", "genai_prices")
HELLO, NOTE = [{"role": "user", "content": "Hello."}], "Hurry up."
FUNCTION = {"type": "function", "function": {"name": "search"}}
CHAT, GEMINI = "/v1/chat/completions", "/v1/models/gemini-3-flash-preview:generateContent"


@pytest.fixture
def post():
    import httpx

    with httpx.Client(verify=False) as client:
        yield lambda server, path, headers=None, **body: client.post(server.root + path, json=body, headers=headers)


def last_call(post, path, headers=None, **body):
    with Server("Fine.") as server, sw.stop_when(sw.MaxMessageTermination(1).wrap_up(NOTE)):
        for _ in range(2):
            post(server, path, headers, **body)
    return server.served[1].body


@pytest.mark.parametrize(
    ("model", "roles"),
    [
        ("gpt-4o", ["user", "assistant", "tool", "system"]),
        ("anthropic/claude-sonnet-5", ["user", "assistant", "tool", "user"]),
        ("mistral-large-latest", ["user", "assistant", "tool"]),
    ],
)
def test_a_note_follows_a_tools_result_in_a_role_that_the_model_takes(post, model, roles):
    messages = [*HELLO, {"role": "assistant", "content": "So."}, {"role": "tool", "content": "Found."}]
    sent = last_call(post, CHAT, model=model, messages=messages)["messages"]
    assert [message["role"] for message in sent] == roles and sent[:2] == messages[:2]
    assert sent[-1]["content"].endswith(f"{NOTE}\n</system-note>")


def test_gemini_keeps_its_tool_config_and_gets_no_mode_without_functions(post):
    contents, search = [{"role": "user", "parts": [{"text": "Hello."}]}], {"googleSearch": {}}
    assert "toolConfig" not in last_call(post, GEMINI, contents=contents, tools=[search])
    tools, config = [search, {"functionDeclarations": [{"name": "look"}]}], {"includeServerSideToolInvocations": True}
    sent = last_call(post, GEMINI, contents=contents, tools=tools, toolConfig=config)
    assert (sent["tools"], sent["toolConfig"]) == (tools, {**config, "functionCallingConfig": {"mode": "NONE"}})


def test_claude_on_converse_is_forbidden_its_tools_in_its_own_field(post):
    config = {"tools": [{"toolSpec": {"name": "look"}}]}
    messages = [{"role": "user", "content": [{"text": "Hello."}]}]
    sent = last_call(post, "/model/anthropic.claude-sonnet-5/converse", messages=messages, toolConfig=config)
    assert (sent["toolConfig"], sent["additionalModelRequestFields"]) == (config, {"tool_choice": {"type": "none"}})


def test_allowed_tools_in_auto_mode_are_forbidden_too(post):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [FUNCTION]}}
    sent = last_call(post, CHAT, model="gpt-4o", messages=HELLO, tools=[FUNCTION], tool_choice=choice)
    assert sent["tool_choice"] == "none"


def test_a_bare_token_is_no_signature(post):
    assert NOTE in str(last_call(post, CHAT, {"Authorization": "aaa.bbb.ccc"}, model="glm-4", messages=HELLO))


def test_an_edited_body_keeps_its_size_and_its_text():
    import httpx

    body = {"model": "gpt-4o", "stream": True, "messages": [{"role": "user", "content": "Договор. " * 1000 + "\ud83d"}]}
    raw = json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
    with Server("Fine.") as server, sw.stop_when(sw.TokenUsageTermination(10**6)):
        httpx.post(server.root + CHAT, content=raw, verify=False)
    assert len(server.served[0].raw) < len(raw) + 50 and server.served[0].body["messages"] == body["messages"]


def test_a_limit_of_zero_stays(post):
    with Server("Fine.") as server, sw.stop_when(sw.CostTermination(1, hard=True)):
        post(server, "/v1/messages", model="claude-sonnet-4-6", max_tokens=0, messages=HELLO)
    assert server.served[0].body["max_tokens"] == 0


def test_a_later_block_puts_back_the_notes_that_claudes_thinking_is_bound_to(post):
    policy = sw.MaxMessageTermination(1).nudge(NOTE) | sw.MaxMessageTermination(3).wrap_up()
    messages, settings = [], {"model": "claude-sonnet-5-5", "max_tokens": 99, "tools": [{"name": "search"}]}
    with Server(BindingClaude(call("search"))) as server:
        for task in ("Find it.", "Find more."):
            said = [{"type": "text", "text": task}]
            with sw.stop_when(policy) as handle:
                while said:
                    messages.append({"role": "user", "content": said})
                    reply = post(server, "/v1/messages", messages=messages, **settings).raise_for_status().json()
                    messages.append({"role": "assistant", "content": reply["content"]})
                    calls = [block for block in reply["content"] if block["type"] == "tool_use"]
                    said = [{"type": "tool_result", "tool_use_id": one["id"], "content": "No."} for one in calls]
            assert handle.last_stop.wrapped_up and handle.usage.calls == 4
    assert len(server.requests) - server.calls == 3  # a try for each note, and one with the wrong text


@pytest.mark.parametrize("status", [400, 403, 404, 415, 422, 500])
@pytest.mark.parametrize("edit", ["stream_options", "tool_choice", "system-note"])
def test_a_rejected_edit_is_taken_back(post, edit, status):
    def script(request):
        return Rejection("No.", status) if edit in request else "Fine."

    with Server(script) as server, sw.stop_when(sw.MaxMessageTermination(1).wrap_up()):
        for _ in range(2):
            tries = range(1 + (status == 500))  # which may pass, so it is left to the caller's first retry
            body = {"model": "m", "messages": HELLO, "tools": [FUNCTION], "stream": True}
            assert any(post(server, CHAT, **body).is_success for _ in tries)
    assert server.calls == 2


@pytest.mark.parametrize(("message", "requests"), [("Unknown field: stream_options", 4), ("A slow image.", 6)])
def test_only_a_rejection_that_names_our_edit_is_remembered(post, message, requests):
    with Server(lambda request: Rejection(message) if "stream_options" in request else "Fine.") as server:
        for _ in range(3):
            with sw.stop_when(sw.TokenUsageTermination(10**6)):
                post(server, CHAT, model="m", messages=HELLO, stream=True)
    assert (server.calls, len(server.requests)) == (3, requests)


@pytest.mark.parametrize("status", [401, 429, 503])
def test_a_busy_server_is_not_asked_again_by_us(post, status):
    with Server(status) as server, sw.stop_when(sw.TokenUsageTermination(9000, hard=True)):
        assert [post(server, CHAT, model="m", messages=HELLO, stream=True).status_code for _ in "ab"] == [status] * 2
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (413, "Request too large on tokens per minute (TPM): Limit 8000, Requested {}"),
        (429, "Rate limit reached on tokens per min (TPM): Limit 9000, Used 1000, Requested {}."),
        (402, "This request requires more credits, or fewer max_tokens. You requested up to {}."),
    ],
)
def test_our_output_limit_is_lowered_to_the_accounts_allowance_and_never_dropped(post, status, message):
    def script(request):
        asked = 20 + limit_of(request)
        return Rejection(message.format(asked), status) if asked > 8000 else "Fine."

    with Server.metered(script, maximum=10**6) as server, contextlib.suppress(sw.Interrupted):
        with sw.stop_when(sw.TokenUsageTermination(50_000, hard=True)):
            assert post(server, CHAT, model="m", messages=HELLO).is_success
    assert 4000 < limit_of(server.served[0]) < 8000


def test_a_note_goes_before_the_start_of_the_reply(post):
    prefill = {"role": "assistant", "content": "{"}
    *earlier, last = last_call(
        post, "/v1/messages", model="claude-haiku-4-5", max_tokens=99, messages=[*HELLO, prefill]
    )["messages"]
    assert last == prefill and NOTE in json.dumps(earlier)


@pytest.mark.parametrize("cap", [2000, 3000, 4000])
def test_a_hard_wrap_up_leaves_gemini_room_to_think_and_to_answer(post, cap):
    contents, config = [{"role": "user", "parts": [{"text": "Go."}]}], {"thinkingConfig": {"thinkingBudget": 2000}}
    with Server.metered("Fine.") as server, sw.stop_when(sw.TokenUsageTermination(cap, hard=True).wrap_up(NOTE)):
        while not any(NOTE in request for request in server.served):
            post(server, GEMINI, contents=contents, generationConfig=config)
            contents += [{"role": role, "parts": [{"text": "Some more words."}]} for role in ("model", "user")]
    last = server.served[-1].body["generationConfig"]
    assert last["maxOutputTokens"] - last["thinkingConfig"]["thinkingBudget"] >= 200
