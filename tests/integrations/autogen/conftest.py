import asyncio
import logging
from importlib import metadata
from importlib.util import find_spec

import pytest

from stopwhen.integrations.autogen import _patches

# AutoGen's MCP and Anthropic clients need older packages than the other frameworks do.
collect_ignore = [] if find_spec("mcp") and metadata.version("mcp").startswith("1.") else ["older_clients"]


@pytest.fixture(autouse=True)
async def nothing_is_left_behind(caplog):
    yield
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert not _patches._patches
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []
