import pytest


@pytest.fixture(params=["plain", "stream", "sync"])
def mode(request):
    return request.param


@pytest.fixture
def session():
    import agents

    session = agents.SQLiteSession("test")
    yield session
    session.close()
