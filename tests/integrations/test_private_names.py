"""A framework's release that lacks a private name loses only the feature that needs it."""

from importlib import import_module

import pytest

import stopwhen as sw
from stopwhen.integrations import _extras
from support import needs
from support.drivers import Call, Model


def features(framework):
    internals = import_module(f"stopwhen.integrations.{framework}._internals")
    return {name: value for name, value in vars(internals).items() if isinstance(value, _extras.Feature)}


@pytest.fixture
def lose(monkeypatch):
    """Have a feature ask for a name that no release has."""

    def lose(framework, *names):
        for name in names:
            monkeypatch.setattr(features(framework)[name], "names", {"stopwhen:NoSuchClass": "_gone"})
        _extras._first_missing.cache_clear()

    yield lose
    _extras._first_missing.cache_clear()


FRAMEWORKS = [
    pytest.param("openai_agents", marks=needs("agents")),
    pytest.param("pydantic_ai", marks=needs("pydantic_ai")),
    pytest.param("langchain", marks=needs("langchain")),
    pytest.param("agent_framework", marks=needs("agent_framework_orchestrations")),
]


def ping() -> str:
    """Answer at once."""
    return "pong"


def driver_of(framework, policy, model):
    return import_module(f"support.drivers.{framework}").DRIVERS[0](policy, model, [ping])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_installed_release_has_them_all(framework):
    assert [name for name, feature in features(framework).items() if not feature] == []


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("limit", [lambda: sw.MaxMessageTermination(3), lambda: sw.MaxToolCallTermination(2)])
async def test_a_count_needs_no_feature_but_the_one_that_follows_a_run(framework, limit, lose):
    lose(framework, *features(framework).keys() - {"RESULTS", "RUNS"})
    driver = driver_of(framework, limit(), model := Model(Call("ping")))
    with sw.RunHandle() as handle:
        outcome = await driver.run("go", "plain")
    assert handle.last_stop and len(model.requests) == outcome.texts.count("pong") == 2 and not outcome.unanswered


@pytest.mark.parametrize(
    ("framework", "feature", "policy", "purpose"),
    [
        pytest.param("openai_agents", "TURNS", sw.TimeoutTermination(9), "in mid-turn", marks=needs("agents")),
        pytest.param(
            "openai_agents", "MODEL_CALLS", sw.MaxMessageTermination(9).wrap_up(), "tell", marks=needs("agents")
        ),
        pytest.param("pydantic_ai", "CUTS", sw.ExternalTermination(), "to cut", marks=needs("pydantic_ai")),
        pytest.param("pydantic_ai", "SPEND", sw.TokenUsageTermination(9), "spend", marks=needs("pydantic_ai")),
        pytest.param("langchain", "RUNS", sw.MaxMessageTermination(9), "follow a run", marks=needs("langchain")),
    ],
)
def test_whoever_needs_a_lost_feature_is_told_at_once(framework, feature, policy, purpose, lose):
    lose(framework, feature)
    with pytest.raises(RuntimeError, match=rf"has no \S+\._gone, which stopwhen needs .*{purpose}.*pip install"):
        driver_of(framework, policy, Model("end"))
