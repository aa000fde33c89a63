"""The parsers, without a network. A response reads the same however its bytes are split."""

import json
import tracemalloc
from importlib.util import find_spec
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stopwhen._http._framing import Body
from stopwhen._http._metering import usage_of
from stopwhen._http.apis import recognised
from support.server import Reply, Request, call, rendered, think

PATHS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "anthropic",
    "/v1beta/models/m:streamGenerateContent": "gemini",
}
if find_spec("botocore"):
    PATHS |= {"/model/m/converse-stream": "bedrock", "/model/m/invoke-with-response-stream": "anthropic"}
BODY = {"model": "m", "messages": [], "input": [], "contents": [], "max_tokens": 9, "stream": True}
ASKING = {**BODY, "stream_options": {"include_usage": True}}
words = st.text(min_size=1, max_size=30) | st.sampled_from(['"usage":null,', "data: [DONE]\n\n", "😀 查 \u2028"])


def chunks_of(path, reply, body=ASKING):
    whole, chunks = rendered(Request(PATHS[path], path, {}, b"", body, 0), reply)
    return json.dumps(whole, ensure_ascii=False).encode(), b"".join(chunks)


def read(path, chunks, **options):
    reading = recognised(path, json.dumps(BODY))
    body = Body(reading, **options)
    return reading, b"".join([*map(body.feed, chunks), body.end()])


def split(data, draw):
    places = draw(st.lists(st.integers(0, len(data)), max_size=12) | st.just(range(len(data))))
    return [data[start:end] for start, end in pairwise([0, *sorted(places), len(data)])]


@pytest.mark.slow_rows
@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=40)
@given(text=words, query=words, streamed=st.booleans(), data=st.data())
def test_any_split_gives_the_same_reading_and_the_same_bytes(path, text, query, streamed, data):
    sent = chunks_of(path, Reply(think("Hm."), text, call("search", query=query), call("other")))[streamed]
    reading, passed = read(path, split(sent, data.draw))
    assert passed == sent and reading.is_finished and reading.tokens() == (60, 40) and str(reading.text) == text
    calls = [(tool.name, json.loads(str(tool.arguments) or "{}")) for tool in reading.tools.values()]
    assert calls == [("search", {"query": query}), ("other", {})]


@settings(max_examples=60)
@given(text=words, ending=st.sampled_from([b"\n", b"\r\n", b"\r"]), data=st.data())
def test_any_split_hides_exactly_the_usage_that_we_asked_for(text, ending, data):
    path, reply = "/v1/chat/completions", Reply(text, call("search"))
    asked, plain = (chunks_of(path, reply, body)[1].replace(b"\n", ending) for body in (ASKING, BODY))
    reading, passed = read(path, split(asked, data.draw), hides_usage=True)
    assert passed == plain and reading.tokens() == (60, 40)


@pytest.mark.parametrize("path", PATHS)
def test_a_stream_that_ends_at_any_byte_is_estimated_or_exact_and_never_free(path):
    sent = chunks_of(path, Reply("Some words of an answer."))[1]
    reading = recognised(path, json.dumps({**BODY, "messages": [{"role": "user", "content": "Hello"}]}))
    body = Body(reading)
    for index in range(len(sent)):
        body.feed(sent[index : index + 1])
        usage = usage_of(reading, "")
        is_exact = not usage._stopwhen_bill.estimated
        assert (usage.prompt_tokens, usage.completion_tokens) == (60, 40) if is_exact else usage.prompt_tokens > 0
    assert is_exact


def events(*sent):
    return [f": a comment\nevent: x\ndata:{json.dumps(event)}\n\n".encode() for event in sent]


def delta(**said):
    return {"choices": [{"index": 0, "delta": said}]}


@pytest.mark.parametrize("index", [None, 0])
def test_parallel_calls_from_a_server_that_does_not_number_them(index):
    def piece(**given):
        return delta(tool_calls=[{**given, **({} if index is None else {"index": index})}])

    sent = [piece(id=key, function={"name": key, "arguments": "{"}) for key in "ab"]
    rest = piece(function={"arguments": "}"})
    reading, _ = read("/v1/chat/completions", events(sent[0], rest, sent[1], rest))
    assert [(tool.name, str(tool.arguments)) for tool in reading.tools.values()] == [("a", "{}"), ("b", "{}")]


def test_a_surrogate_pair_that_two_chunks_share_is_one_character():
    reading, _ = read("/v1/chat/completions", events(delta(content="\ud83d"), delta(content="\ude00 \ud83d")))
    assert str(reading.text) == "😀 \ufffd"


@pytest.mark.parametrize(
    ("path", "response", "tokens"),
    [
        ("/chat/completions", {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 55}}, (10, 45)),
        ("/chat/completions", {"usage": {"prompt_tokens": 9.5, "completion_tokens": -5}}, (10, 0)),
        (
            "/responses/compact",
            {"object": "response.compaction", "usage": {"input_tokens": 9, "output_tokens": 2}},
            (9, 2),
        ),
        ("/messages", {"usage": {"input_tokens": 1, "cache_read_input_tokens": 20, "output_tokens": 5}}, (21, 5)),
        (
            "/m:generateContent",
            [{"usageMetadata": {"promptTokenCount": 1, "toolUsePromptTokenCount": 2, "thoughtsTokenCount": 7}}],
            (3, 7),
        ),
        (
            "/converse",
            {"output": {}, "usage": {"inputTokens": 1, "cacheWriteInputTokens": 8, "outputTokens": 5}},
            (9, 5),
        ),
    ],
)
def test_all_input_and_all_output_count(path, response, tokens):
    assert read(path, [json.dumps(response).encode()])[0].tokens() == tokens


@pytest.mark.parametrize("hides_usage", [False, True])
def test_memory_grows_only_by_a_streams_text(hides_usage):
    body, (chunk,) = (
        Body(recognised("/chat/completions", json.dumps(BODY)), hides_usage=hides_usage),
        events(delta(content="word ")),
    )
    tracemalloc.start()
    for _ in range(20_000):
        body.feed(chunk)
    ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/stopwhen/_http/*")])
    tracemalloc.stop()
    assert 20_000 < sum(trace.size for trace in ours.traces) < 1.5 * 20_000 * len("word ")
