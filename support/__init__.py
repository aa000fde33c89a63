"""Message builders and environment marks."""

import asyncio
import inspect
import json
import os
from importlib import metadata
from importlib.util import find_spec

import pytest

from stopwhen.messages import (
    FunctionCall,
    FunctionExecutionResult,
    RequestUsage,
    TextMessage,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)

AUTOGEN = metadata.version("autogen-agentchat") if find_spec("autogen_agentchat") else None
AUTOGEN_07 = bool(AUTOGEN and AUTOGEN.startswith("0.7"))

#: Set by CI in the full environment, where a missing dependency is a failure.
NOTHING_MAY_SKIP = bool(os.environ.get("STOPWHEN_NO_SKIPS"))

needs_autogen_07 = pytest.mark.skipif(not AUTOGEN_07 and not NOTHING_MAY_SKIP, reason="needs AutoGen 0.7")


def needs(*modules):
    missing = [module for module in modules if not find_spec(module)]
    return pytest.mark.skipif(bool(missing) and not NOTHING_MAY_SKIP, reason=f"needs {missing}")


def say(content="hello", source="agent", tokens=None, **fields):
    usage = RequestUsage(*tokens) if tokens else None
    return TextMessage(content=content, source=source, models_usage=usage, **fields)


def tool_use(name="search", result="found", *, error=False, source="agent", call_id="1", **arguments):
    """A request and its result."""
    content = f"Error: {result}" if error else result
    return [
        ToolCallRequestEvent(source=source, content=[FunctionCall(call_id, json.dumps(arguments), name)]),
        ToolCallExecutionEvent(
            source=source,
            content=[FunctionExecutionResult(content=content, name=name, call_id=call_id, is_error=error)],
        ),
    ]


async def first_stop(condition, *batches):
    """(index, reason) of the batch at which `condition` fires, or None. A string or message is a batch of one."""
    for index, batch in enumerate(batches):
        batch = say(batch) if isinstance(batch, str) else batch
        stop = await condition(batch if isinstance(batch, list) else [batch])
        if stop is not None:
            return index, stop.content
    return None


async def eventually(is_true):
    """Poll a plain or async function. The test's timeout is the only limit."""
    while not (await result if inspect.isawaitable(result := is_true()) else result):
        await asyncio.sleep(0.005)


async def let_others_run():
    """Give the other tasks time to get as far as they can. On a busy machine, a short sleep is only a turn or two."""
    for _ in range(200):
        await asyncio.sleep(0)
    await asyncio.sleep(0.02)
