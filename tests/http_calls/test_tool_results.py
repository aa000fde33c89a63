"""Tool and loop limits hold however an agent sends its results, and a block says what it cannot do."""

import warnings
from contextlib import suppress

import pytest

import stopwhen as sw
from support import needs
from support.server import Server, call

pytestmark = needs("httpx")
TASK = {"role": "user", "content": "Is it in stock?"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("stock", "order")]
FORCED = {"tools": TOOLS[:1], "tool_choice": "required"}


def post(server, path="chat/completions", **request):
    import httpx

    return httpx.post(f"{server.url}/{path}", json={"model": "gpt-4o", **request}, verify=False).json()


def ask(server, messages, **request):
    return post(server, messages=messages, **request)["choices"][0]["message"]


def with_id(reply, call_id):
    return {**reply, "tool_calls": [{**reply["tool_calls"][0], "id": call_id}]}


#: What an agent adds to its history after a reply, and the rest of its requests.
AGENTS = {
    "as text": (lambda reply, text: [reply, {"role": "user", "content": f"Observation: {text}"}], {"tools": TOOLS}),
    "under another id": (
        lambda reply, text: [
            with_id(reply, key := f"own_{id(reply)}"),
            {"role": "tool", "tool_call_id": key, "content": text},
        ],
        {"tools": TOOLS},
    ),
    "with no id": (lambda reply, text: [with_id(reply, ""), {"role": "tool", "content": text}], {"tools": TOOLS}),
    "after a forced call": (
        lambda reply, text: [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": text}],
        FORCED,
    ),
    "in place of a rejected answer": (lambda reply, text: [{"role": "user", "content": text}], FORCED),
}
PAGES = ["harbour cranes", "orchard frost", "glacier surveys", "violin repair", "desert wells", "coral counts"]


def calls_under(policy, how, results):
    (added, request), messages, replies = AGENTS[how], [TASK], []
    with Server(call("stock", item="kettle")) as server, suppress(sw.Interrupted), sw.stop_when(policy):
        for result in results:
            replies.append(ask(server, messages, **request))
            messages += added(replies[-1], result)
    return server.calls


@pytest.mark.parametrize("how", AGENTS)
def test_a_result_is_found(how):
    assert calls_under(sw.MaxToolCallTermination(3), how, PAGES) == 3
    assert calls_under(sw.FunctionCallTermination("stock"), how, PAGES) == 1


@pytest.mark.parametrize("how", list(AGENTS)[:-1])
def test_the_same_result_is_a_loop_and_a_new_one_is_progress(how):
    assert calls_under(sw.LoopTermination(), how, ["4 left"] * 9) == 4
    assert calls_under(sw.LoopTermination(), how, PAGES) == len(PAGES)


def test_a_call_whose_result_never_comes_counts_but_its_tool_may_still_call_a_model():
    with Server(lambda request: call("stock") if "tools" in request.body else "4 left") as server:
        with pytest.raises(sw.Interrupted), sw.stop_when(sw.MaxToolCallTermination(2, "stock")) as handle:
            for page in PAGES:
                ask(server, [{"role": "user", "content": page}], tools=TOOLS)
                ask(server, [{"role": "user", "content": "The tool's own question"}])
    assert server.calls == 4 and "count: 2" in handle.last_stop.reason


@pytest.mark.parametrize(("outputs", "calls"), [(PAGES, 6), (["the same page"] * 9, 4)])
def test_the_same_code_is_a_loop_only_if_its_output_is_the_same(outputs, calls):
    messages, seen = [TASK], []
    policy = sw.LoopTermination() | sw.FunctionalTermination(seen.extend)
    with Server("```python\nprint(next_page())\n```") as server, suppress(sw.Interrupted), sw.stop_when(policy):
        for output in outputs:
            messages += [ask(server, messages), {"role": "user", "content": f"It is about {output}."}]
    assert server.calls == calls and {message.source for message in seen} == {"assistant"}


@pytest.mark.parametrize(("agents", "is_loop"), [(["billing", "sales"], True), (["one reviewer"], False)])
def test_agents_that_hand_the_same_words_back_and_forth_are_a_loop_and_a_batch_is_not(agents, is_loop):
    with (
        Server("This one is yours.") as server,
        suppress(sw.Interrupted),
        sw.stop_when(sw.LoopTermination()) as handle,
    ):
        for step in range(12):
            system = {"role": "system", "content": agents[step % len(agents)]}
            ask(server, [system, {"role": "user", "content": f"Step {step}. You were told: This one is yours."}])
    assert bool(handle.last_stop) == is_loop == (server.calls < 12)


def test_a_tool_that_the_provider_has_run_holds_no_turn_open():
    def with_shell(body):
        ran = [{"type": "shell_call", "call_id": "1", "action": {}}, {"type": "shell_call_output", "call_id": "1"}]
        return {**body, "output": [*ran, *body["output"]]} if "output" in body else body

    with (
        Server("It passes. APPROVE", edit=with_shell) as server,
        sw.stop_when(sw.KeywordTermination("APPROVE")) as handle,
    ):
        post(server, "responses", input="Test it.")
        assert handle.last_stop


@pytest.mark.parametrize("ending", ["normally", "stopped", "error"])
def test_a_block_that_saw_no_call_warns_however_it_ends(ending):
    with pytest.warns(sw.StopwhenWarning, match="saw no model call") as caught, suppress(KeyError):
        with sw.stop_when(sw.TimeoutTermination(0 if ending == "stopped" else 600)):
            if ending == "error":
                raise KeyError
    assert [warning.filename for warning in caught] == [__file__]


def test_one_whose_calls_were_rejected_does_not():
    with Server(401) as server, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with sw.stop_when(sw.TokenUsageTermination(9)):
            post(server, messages=[TASK])
    assert caught == []


@pytest.mark.parametrize(
    "policy",
    [
        sw.KeywordTermination("APPROVE", sources="critic"),
        sw.SourceMatchTermination(["critic"]),
        sw.MaxMessageTermination(1).only_from("critic"),
        sw.HandoffTermination("user"),
    ],
    ids=repr,
)
def test_a_condition_on_a_name_that_nothing_gives_warns_once_and_before_a_long_block_ends(policy):
    with (
        Server("APPROVE") as server,
        pytest.warns(sw.StopwhenWarning, match="never fires for .* in this") as caught,
    ):
        with sw.stop_when(policy):
            for _ in range(12):
                ask(server, [TASK])
            assert len(caught) == 1
    assert len(caught) == 1
