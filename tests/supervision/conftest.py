import asyncio
import logging

import pytest

from stopwhen.supervision import _patches


@pytest.fixture(autouse=True)
async def nothing_is_left_behind(caplog):
    yield
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert not _patches._patches
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []
