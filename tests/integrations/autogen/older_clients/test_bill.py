import pytest

from support.bills import BILLS, charged_and_due


@pytest.mark.parametrize("mode", ["async", "stream"])
@pytest.mark.parametrize(("patches", "dropped"), [("1", ()), ("0", ("cache", "1h cache", "search"))])
async def test_anthropics_bill(mode, patches, dropped, monkeypatch):
    monkeypatch.setenv("STOPWHEN_PATCH", patches)
    charged, due = await charged_and_due("autogen", BILLS["anthropic"], mode, without=dropped)
    assert charged == due
