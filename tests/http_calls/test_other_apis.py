"""Any model call counts, whatever its API, and an app's own request does not."""

import json
import threading
from contextlib import suppress

import pytest

import stopwhen as sw
from stopwhen.messages import text_of
from support import needs
from support.server import Raw, Reply, Server

pytestmark = needs("httpx", "requests")
HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"model": "m", "messages": HELLO}
TOKENS = {"input_tokens": 60, "output_tokens": 40}


def events(*bodies):
    return Raw(chunks=[f"data: {json.dumps(body)}\n\n" for body in bodies])


def lines(*bodies, hangs=False):
    return Raw(chunks=[json.dumps(body) + "\n" for body in bodies], hangs=hangs)


def ollama(text, **more):
    return {"model": "m", "message": {"role": "assistant", "content": text, **more}, "done": False}


DONE = {**ollama(""), "done": True, "prompt_eval_count": 60, "eval_count": 40}
#: Each says "Fine, thanks." in 60 and 40 tokens.
CHATS = {
    "ollama": ("/api/chat", {**ASK, "stream": False}, Raw({**DONE, "message": ollama("Fine, thanks.")["message"]})),
    "ollama, streamed": ("/api/chat", ASK, lines(ollama("Fine, "), ollama("thanks."), DONE)),
    "ollama's generate": (
        "/api/generate",
        {"model": "m", "prompt": "Hello", "stream": True},
        lines({"response": "Fine, thanks."}, {"done_reason": "stop", "prompt_eval_count": 60, "eval_count": 40}),
    ),
    "cohere": (
        "/v2/chat",
        ASK,
        Raw(
            {
                "message": {"content": [{"type": "text", "text": "Fine, thanks."}]},
                "usage": {"billed_units": TOKENS, "tokens": {"input_tokens": 999, "output_tokens": 999}},
            }
        ),
    ),
    "dashscope, whose stream repeats the text so far": (
        "/api/v1/services/aigc/text-generation/generation",
        {"model": "m", "input": {"messages": HELLO}},
        events(
            {"output": {"text": "Fine, ", "finish_reason": "null"}},
            {"output": {"text": "Fine, thanks.", "finish_reason": "stop"}, "usage": TOKENS},
        ),
    ),
    "legacy completions": (
        "/v1/completions",
        {"model": "m", "prompt": ["Hello"]},
        Raw({"choices": [{"text": "Fine, thanks."}], "usage": {"prompt_tokens": 60, "completion_tokens": 40}}),
    ),
    "a model in the path": (
        "/model/meta.llama3/predict",
        {"prompt": "Hello"},
        Raw({"generation": "Fine, thanks.", "prompt_token_count": 60, "generation_token_count": 40}),
    ),
    "an unknown path": ("/ask", {"model": "m", "prompt": "Hello"}, Raw({"text": "Fine, thanks.", "usage": TOKENS})),
}


@pytest.fixture(params=["httpx", "requests"])
def post(request):
    return lambda url, body: __import__(request.param).post(url, json=body)


@pytest.mark.parametrize("api", CHATS)
def test_a_reply_is_read_counted_and_then_refused(post, api):
    (path, request, answer), seen = CHATS[api], []
    policy = sw.FunctionalTermination(seen.extend) | sw.TokenUsageTermination(250)
    with Server(other=lambda _: answer) as server, pytest.raises(sw.Interrupted), sw.stop_when(policy) as handle:
        for _ in range(9):
            assert post(server.root + path, request).text == ("".join(answer.chunks) or json.dumps(answer.body))
    assert [request.body for request in server.served] == [request] * 3
    assert list(map(text_of, seen)) == ["Fine, thanks."] * 3
    assert (handle.usage.input_tokens, handle.usage.output_tokens, handle.usage.estimated) == (180, 120, False)


def test_a_reply_without_usage_is_estimated(post):
    with Server(other=lambda _: Raw({"outputs": [{"text": "word " * 500}]})) as server:
        with sw.stop_when(sw.TokenUsageTermination(400)) as handle:
            post(f"{server.root}/v1/generate", {"model": "m", "inputs": "Hello"})
    assert handle.last_stop and handle.usage.estimated and handle.usage.output_tokens >= 500


@pytest.mark.parametrize("answer", [Raw(hangs=True), lines(ollama("Fine, "), hangs=True)], ids=["headers", "stream"])
def test_a_button_cuts_a_hung_call(post, answer):
    with Server(other=lambda _: answer) as server:
        with pytest.raises(sw.Interrupted) as cut, sw.stop_when(sw.MaxMessageTermination(9)) as handle:
            threading.Thread(target=lambda: server.hanging.wait(60) and handle.stop()).start()
            post(f"{server.root}/api/chat", ASK)
        assert cut.value.started and server.client_left.wait(60)


def test_embeddings_are_spend_and_no_message(post):
    answer, messages = (
        Raw({"data": [{"embedding": [0.1]}], "usage": {"total_tokens": 100}}),
        sw.MaxMessageTermination(1),
    )
    with Server(other=lambda _: answer) as server:
        with pytest.raises(sw.Interrupted), sw.stop_when(messages | sw.TokenUsageTermination(350, hard=True)) as handle:
            for _ in range(9):
                post(f"{server.url}/embeddings", {"model": "m", "input": ["Hello"]})
    assert (server.calls, handle.usage.total_tokens) == (3, 300) and messages not in handle.last_stop


def test_embeddings_without_a_price_warn_once_and_end_no_run(post):
    with Server(other=lambda _: Raw({"usage": {"prompt_tokens": 100}})) as server:
        with pytest.warns(sw.StopwhenWarning, match="No price is known for the model 'mine'.*count as free") as caught:
            with sw.stop_when(sw.CostTermination(1, prices={"other": (1, 1)})) as handle:
                for _ in range(2):
                    post(f"{server.root}/api/embed", {"model": "mine", "input": "Hello"})
    assert len(caught) == 1 and handle.last_stop is None and handle.usage.calls == 2


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/cars", {"model": "Civic", "year": 2020}),
        ("/tickets", {"model": "Civic", "message": "It will not start.", "text": "x", "input": "form"}),
        ("/models/civic/reviews", {"text": "Good."}),
        ("/chat", {"messages": HELLO}),
        ("/v1/tokenize", {"model": "m", "prompt": "Hello"}),
        ("/api/show", {"model": "llama3"}),
        ("/predict", {"model": "churn", "inputs": [[1, 2]]}),
        ("/history/save", {"model": "gpt-4o", "messages": HELLO}),
        ("/audit", {"model": "gpt-4o", "prompt": "Hello", "completion": "Hi"}),
    ],
)
def test_an_apps_own_request_passes_untouched_also_after_the_stop(post, path, body):
    with Server("Fine.") as server, sw.stop_when(sw.MaxMessageTermination(1)) as handle:
        post(f"{server.url}/chat/completions", ASK)
        assert handle.last_stop and post(server.root + path, body).json() == body
    assert handle.usage.calls == 1


def test_so_does_one_at_a_path_that_ends_like_a_providers(post):
    with Server("Fine.") as server, sw.stop_when(sw.MaxMessageTermination(1)) as handle:
        post(f"{server.url}/chat/completions", ASK)
        post(f"{server.root}/survey/responses", answer := {"model": "Golf", "score": 3})
    assert server.requests[-1].body == answer and handle.usage.calls == 1


@pytest.mark.filterwarnings("ignore:The stop_when block saw no model call")
def test_one_that_only_looks_like_a_call_costs_nothing(post):
    with Server() as server, sw.stop_when(sw.MaxMessageTermination(1) | sw.TokenUsageTermination(1)) as handle:
        post(f"{server.root}/templates", {"model": "gpt-4o", "prompt": "Be brief."})
    assert (handle.last_stop, handle.usage.calls) == (None, 0)


def test_ollama_gets_a_hard_cap_and_a_wrap_up_and_its_tool_calls_count(post):
    asked = ollama("", tool_calls=[{"function": {"name": "look", "arguments": {"q": "rain"}}}])
    request = {**ASK, "tools": [{"type": "function", "function": {"name": "look"}}]}
    policy = sw.MaxToolCallTermination(2).wrap_up("Answer now.") | sw.TokenUsageTermination(5000, hard=True)
    with Server(other=lambda request: lines(asked if "tools" in request.body else ollama("Wet."), DONE)) as server:
        with suppress(sw.Interrupted), sw.stop_when(policy) as handle:
            for _ in range(9):
                post(f"{server.root}/api/chat", request)
                request["messages"] = [*request["messages"], asked["message"], {"role": "tool", "content": "It rains."}]
    assert server.calls == 3 and handle.last_stop.wrapped_up and "Answer now." in server.served[-1]
    assert all(0 < request.body["options"]["num_predict"] < 5000 for request in server.served)


@pytest.mark.parametrize("gzip", [False, True])
def test_requests_streams_a_chat_completion_and_keeps_its_connection(gzip):
    import requests

    with Server(Reply("Fine."), gzip=gzip) as server, requests.Session() as session:
        url, body = f"{server.url}/chat/completions", {**ASK, "stream": True}
        plain = list(session.post(url, json=body, stream=True).iter_lines())
        with sw.stop_when(sw.TokenUsageTermination(999)) as handle:
            watched = [list(session.post(url, json=body, stream=True).iter_lines()) for _ in range(2)]
    assert [len(got) for got in watched] == [len(plain)] * 2 and b"usage" not in b"".join(watched[0])
    assert (handle.usage.total_tokens, server.connections) == (200, 1)


def test_urllib3_itself_gives_a_response_of_its_own_class_and_the_providers_error():
    import urllib3

    with Server("Fine.") as server, urllib3.PoolManager() as pool, sw.stop_when(sw.TokenUsageTermination(999)):
        response = pool.request("POST", f"{server.url}/chat/completions", json=ASK)
        assert isinstance(response, urllib3.HTTPResponse) and response.json()["usage"]["total_tokens"] == 100
        server.script = [400]
        response = pool.request("POST", f"{server.url}/chat/completions", json={**ASK, "stream": True})
        assert (response.status, response.json()["message"]) == (400, "Refused by the script")


def test_an_api_at_any_path_is_limited_once_it_has_given_a_reply(post):
    with Server(other=lambda _: Raw({"output": "Hello there."})) as server:
        with pytest.raises(sw.Interrupted), sw.stop_when(sw.MaxMessageTermination(2)) as handle:
            for _ in range(9):
                post(f"{server.root}/gen", {"model": "mine", "prompt": "Hello"})
    assert server.calls == handle.usage.calls == 2 and handle.usage.output_tokens > 0


@pytest.mark.parametrize(("makes_progress", "calls"), [(False, 3), (True, 9)])
def test_a_prompt_that_grows_by_each_step_is_one_conversation(post, makes_progress, calls):
    prompt = "Find it."
    with Server("Action: look") as server, suppress(sw.Interrupted), sw.stop_when(sw.LoopTermination()):
        for page in ["red", "orange", "yellow", "green", "blue", "indigo", "violet", "black", "white"]:
            post(f"{server.url}/chat/completions", {**ASK, "messages": [{"role": "user", "content": prompt}]})
            prompt += f"\nAction: look\nObservation: {page if makes_progress else 'nothing'}"
    assert server.calls == calls


def test_a_batch_whose_requests_begin_with_the_same_instruction_is_no_loop(post):
    with Server("positive") as server, sw.stop_when(sw.LoopTermination()):
        for review in ["red", "orange", "yellow", "green", "blue", "indigo"]:
            messages = [{"role": "user", "content": text} for text in ("Classify it.", review)]
            post(f"{server.url}/chat/completions", {**ASK, "messages": messages})
            post(f"{server.url}/responses", {"model": "gpt-4o", "prompt": {"id": "p", "variables": {"text": review}}})
    assert server.calls == 12
