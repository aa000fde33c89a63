import re

import pytest

import stopwhen as sw
from stopwhen._ledger import _listed
from support import AUTOGEN, AUTOGEN_07, first_stop, needs, say, tool_use

MILLION_IN = (1_000_000, 0)
needs_metadata = pytest.mark.skipif(bool(AUTOGEN) and not AUTOGEN_07, reason="AutoGen 0.4.5 has no message metadata")


async def spent(cost, *messages):
    await cost(list(messages))
    return cost.progress().used


@needs("genai_prices")
@pytest.mark.parametrize("model", ["gpt-4o", "openai:gpt-4o", "openai/gpt-4o", "gpt-4o-2024-08-06", "OpenAI:GPT-4o"])
async def test_the_usual_spellings(model):
    reply = say(tokens=(60_000, 10_000))
    assert await first_stop(sw.CostTermination(0.50, model), reply, reply) == (
        1,
        "Cost limit of $0.50 reached, spent: $0.50",
    )


async def test_money_is_exact():
    cost = sw.CostTermination(1, "m", prices={"m": (0.1, 0)})
    assert (await first_stop(cost, *[say(tokens=MILLION_IN)] * 11))[0] == 9
    assert (cost.last_stop[cost].limit, cost.last_stop[cost].observed) == (1, 1)


@needs_metadata
async def test_a_calls_own_model_comes_first_then_its_agents_then_the_default():
    cost = sw.CostTermination(9999, "c", models={"writer": "b"}, prices={"a": (1, 0), "b": (10, 0), "c": (100, 0)})
    assert await spent(cost, say("", "writer", MILLION_IN, metadata={"model": "host:a-2025-01-31"})) == 1
    assert await spent(cost, say("", "writer", MILLION_IN, metadata={"model": "my-deployment"})) == 11
    assert await spent(cost, say("", "critic", MILLION_IN)) == 111


@needs_metadata
async def test_an_unknown_price_is_never_a_silent_zero():
    own = {"prices": {"m": (1, 1)}}
    for options in ({"model": "gpt-nonesuch"}, {"models": {"a": "gpt-nonesuch"}}):
        with pytest.raises(ValueError, match=r"'gpt-nonesuch'.*prices="):
            sw.CostTermination(1, **own, **options)
    with pytest.raises(ValueError, match="'gpt-nonesuch'"):
        await sw.CostTermination(1, **own)([say(tokens=(1, 1), metadata={"model": "gpt-nonesuch"})])
    with pytest.raises(ValueError, match=r"'writer'.*names no model"):
        await sw.CostTermination(1, **own)([say("", "writer", (1, 1))])


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(_listed, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="`cost` extra"):
        sw.CostTermination(1, "gpt-4o")


async def test_a_cap_on_tool_calls():
    batches = [tool_use("search"), tool_use("read"), tool_use("read", error=True), tool_use("search")]
    assert (await first_stop(sw.MaxToolCallTermination(2), *batches))[0] == 1
    assert await first_stop(sw.MaxToolCallTermination(2, tools="search"), *batches) == (
        3,
        "Maximum number of tool calls 2 reached for 'search', current tool call count: 2",
    )


async def test_a_success_ends_a_row_of_errors():
    bad, good = tool_use("fetch", "timeout", error=True), tool_use()
    errors = sw.ToolErrorTermination(2)
    assert await first_stop(errors, bad, good, bad, "text", bad) == (
        4,
        "2 consecutive tool errors, the last from 'fetch'",
    )
    assert errors.last_stop[errors].details["error"] == "Error: timeout"
    assert (await first_stop(sw.ToolErrorTermination(2, "fetch"), bad, good, bad))[0] == 2


def parallel(*failures):
    steps = [tool_use(error=failed, call_id=str(index)) for index, failed in enumerate(failures)]
    return [
        events[0].model_copy(update={"content": [e.content[0] for e in events]}) for events in zip(*steps, strict=True)
    ]


@pytest.mark.parametrize("success", range(4))
async def test_parallel_calls_give_one_outcome_whatever_their_order(success):
    mixed = parallel(*(index != success for index in range(4)))
    assert await first_stop(sw.ToolErrorTermination(3), parallel(True, True), mixed, parallel(True, True)) is None
    assert (await first_stop(sw.ToolErrorTermination(3), mixed, parallel(True), parallel(True, True)))[0] == 2


@pytest.mark.parametrize("success", range(4))
async def test_so_do_calls_that_an_earlier_run_asked_for(success):
    async with sw.Run(sw.ToolErrorTermination(3)) as run:
        for index in range(4):
            await run.add_tool_result(str(index), "", name="read", is_error=index != success)
        assert await run.may_continue()


async def test_errors_that_come_as_text():
    errors = sw.ToolErrorTermination(2, error_pattern=re.compile(r"^error\b", re.IGNORECASE))
    errors = sw.TerminationCondition.load_component(errors.dump_component())
    results = ["ERROR 404", "no error", "Error 500"]
    assert (await first_stop(errors, *(tool_use(result=text) for text in results), tool_use(error=True)))[0] == 3
    with pytest.raises(ValueError, match=r"error_pattern '\(' is not valid"):
        sw.ToolErrorTermination(2, error_pattern="(")


async def test_successful_only():
    batches = [tool_use("submit", error=True), *tool_use("submit")]
    assert (await first_stop(sw.FunctionCallTermination("submit"), *batches))[0] == 0
    assert (await first_stop(sw.FunctionCallTermination("submit", successful_only=True), *batches))[0] == 2


@needs("genai_prices")
@pytest.mark.parametrize("model", ["gpt-4o", "claude-sonnet-4-5", "gemini-2.5-pro"])
@pytest.mark.parametrize("tokens", [(1, 1), (1234, 567), (900_000, 9000)])
async def test_flat_and_tiered_prices_agree_with_genai_prices(model, tokens):
    from genai_prices import Usage, calc_price

    expected = calc_price(Usage(input_tokens=tokens[0], output_tokens=tokens[1]), model).total_price
    assert await spent(sw.CostTermination(1e9, model), say(tokens=tokens)) == float(expected)


@needs_metadata
@pytest.mark.parametrize("reported", ["gpt-4o", "gpt-4o-2024-08-06"])
async def test_an_own_price_holds_however_the_call_spells_its_model(reported):
    cost = sw.CostTermination(9999, "openai:gpt-4o", prices={"openai:gpt-4o": (1000, 0)})
    assert await spent(cost, say(tokens=MILLION_IN, metadata={"model": reported})) == 1000


async def test_a_compiled_pattern_keeps_its_flags():
    verbose = sw.ToolErrorTermination(1, error_pattern=re.compile("denied # 1) x", re.VERBOSE))
    assert await verbose(tool_use(result="Access denied"))
    assert await sw.RegexTermination(re.compile(r"^\w$"), flags=re.ASCII)([say("é")]) is None
