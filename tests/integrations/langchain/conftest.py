import pytest

import stopwhen as sw


@pytest.fixture(params=["plain", "stream", "sync", "sync_stream"])
def run(request):
    from support.builders.langchain import GO, THREAD
    from support.drivers.langchain import run_graph

    async def run(graph, given=GO, handle=None, **config):
        with handle or sw.RunHandle() as entered:
            state = await run_graph(graph, given, request.param, THREAD | config)
        return state, entered.last_stop

    return run
