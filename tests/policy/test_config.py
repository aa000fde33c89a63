import json
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

import stopwhen as sw
from stopwhen._policy._config import MAX_NESTING
from stopwhen.base import Component
from stopwhen.conditions import OrTermination
from support import first_stop, say
from support.custom import ExtendsCall, PlainCheck, WithComponent, WordConfig

load = sw.TerminationCondition.load_component
STORED = json.loads((Path(__file__).parents[1] / "data" / "configs_v1.json").read_text(encoding="utf-8"))


class Renamed(sw.MaxMessageTermination):
    pass


def through_json(condition, **options):
    return load(json.loads(condition.dump_component().model_dump_json()), **options)


def leaf(name, provider="autogen_agentchat.conditions", **config):
    return {"provider": f"{provider}.{name}", "component_type": "termination", "version": 1, "config": config}


@pytest.mark.parametrize("expression", STORED)
def test_configs_stored_by_earlier_releases_open_whole(expression):
    assert repr(load(STORED[expression])) == repr(eval(expression, {**vars(sw), "inf": float("inf")}))


async def test_autogens_configs_load_as_our_classes():
    children = [leaf("TextMentionTermination", text="END"), leaf("TokenUsageTermination", max_total_token="5")]
    policy = load(leaf("OrTerminationCondition", "autogen_agentchat.base", conditions=children))
    assert repr(policy) == "TextMentionTermination('END') | TokenUsageTermination(max_total_token=5)"
    assert await policy([say("END")])


def test_the_list_spelling_and_aliases_dump_in_the_first_spelling():
    policy = OrTermination([sw.TextMentionTermination(termination_text="完成"), sw.TimeoutTermination(float("inf"))])
    assert repr(through_json(policy)) == "TextMentionTermination('完成') | TimeoutTermination(inf)"


async def test_custom_classes_load_only_when_allowed():
    policy = WithComponent("halt") | Renamed(1)
    with pytest.raises(ValueError, match=r"Unknown provider 'support.custom.WithComponent'.*allow="):
        through_json(policy)
    loaded = through_json(policy, allow=[WithComponent, Renamed])
    assert repr(loaded) == "WithComponent(word='halt') | Renamed(1)"
    assert (await first_stop(loaded, "a"))[0] == 0


def test_naming_a_module_does_not_import_it(tmp_path, monkeypatch):
    (tmp_path / "named_in_config.py").write_text("class Condition: pass")
    monkeypatch.syspath_prepend(tmp_path)
    named = leaf("Condition", "named_in_config")
    for config in (named, leaf("AndTerminationCondition", "stopwhen.base", conditions=[named])):
        with pytest.raises(ValueError, match="Unknown provider"):
            load(config)
    assert "named_in_config" not in sys.modules


@pytest.mark.parametrize(
    ("config", "error", "text"),
    [
        (leaf("MaxMessageTermination", max_message=3), ValueError, "no config key 'max_message'.*max_messages"),
        (leaf("MaxMessageTermination"), ValueError, "max_messages is missing"),
        (leaf("MaxMessageTermination", max_messages=-3), ValueError, "max_messages.*-3"),
        (leaf("MaxMessageTermination", max_messages="many"), TypeError, "max_messages.*'many'"),
        ({**leaf("ExternalTermination"), "component_version": 2}, ValueError, "version 2.*Upgrade"),
        ({**leaf("ExternalTermination"), "component_type": "agent"}, ValueError, "'agent'"),
        ({**leaf("ExternalTermination"), "confg": {}}, ValueError, "no config key 'confg'"),
        (leaf("OrTerminationCondition", "stopwhen.base", conditions=[]), ValueError, "conditions is empty"),
        (leaf("OrTerminationCondition", "stopwhen.base", conditions=[{"x": 1}]), ValueError, "no config key 'x'"),
        ({"config": {}}, ValueError, "provider is missing"),
        ("{}", TypeError, "Parse JSON"),
    ],
)
def test_bad_configs_get_a_clear_error(config, error, text):
    with pytest.raises(error, match=text):
        load(config)


def test_loading_through_a_class_checks_the_type():
    with pytest.raises(TypeError, match="ExternalTermination, not a MaxMessageTermination"):
        sw.MaxMessageTermination.load_component(leaf("ExternalTermination"))


def test_nesting_has_a_stated_limit():
    policy = sw.MaxMessageTermination(1)
    for depth in range(MAX_NESTING - 1):
        policy = policy | sw.ExternalTermination() if depth % 2 else policy & sw.ExternalTermination()
    assert repr(through_json(policy)) == repr(policy)
    with pytest.raises(ValueError, match=f"more than {MAX_NESTING} deep"):
        (policy | sw.ExternalTermination()).dump_component()
    config = leaf("ExternalTermination")
    for _ in range(5000):
        config = leaf("OrTerminationCondition", "stopwhen.base", conditions=[config])
    with pytest.raises(ValueError, match=f"more than {MAX_NESTING} deep"):
        load(config)


@pytest.mark.parametrize("condition", [sw.FunctionalTermination(len), PlainCheck(), ExtendsCall()], ids=repr)
def test_what_cannot_be_dumped_says_so(condition):
    with pytest.raises(NotImplementedError, match=f"Cannot dump {type(condition).__name__}.*_to_config"):
        (sw.MaxMessageTermination(1) | condition).dump_component()


class Child(WithComponent):
    pass


def test_a_class_loads_itself_and_its_subclasses():
    assert WithComponent.load_component(WithComponent("halt").dump_component()).word == "halt"
    assert type(WithComponent.load_component(Child().dump_component())) is Child
    assert type(load(Child().dump_component(), WithComponent)) is Child
    assert repr(Renamed.load_component(Renamed(2).dump_component())) == "Renamed(2)"
    with pytest.raises(ValueError, match="Unknown provider"):
        Renamed.load_component(Child().dump_component())


class OwnFormat(PlainCheck):
    def dump_component(self):
        return {"kind": "mine"}


class OneWay(PlainCheck):
    def _to_config(self):
        return WordConfig(word="x")


class Mismatched(WithComponent):
    def _to_config(self):
        return Awkward(Level=1, cap=None)


@pytest.mark.parametrize("kind", [OwnFormat, OneWay, Mismatched])
def test_what_would_not_load_is_refused_at_the_dump(kind):
    with pytest.raises((NotImplementedError, ValueError), match=f"Cannot dump {kind.__name__}.*_to_config"):
        (kind() | sw.MaxMessageTermination(3)).dump_component()


class Awkward(BaseModel):
    level: int = Field(alias="Level")
    cap: int | None
    retries: int | None = 3


class WithAwkwardConfig(PlainCheck, Component[Awkward]):
    component_config_schema = Awkward

    def __init__(self, config):
        self.config = config

    def _to_config(self):
        return self.config

    @classmethod
    def _from_config(cls, config):
        return cls(config)


def test_aliases_and_nones_survive_the_trip():
    config = Awkward(Level=2, cap=None, retries=None)
    assert through_json(WithAwkwardConfig(config), allow=[WithAwkwardConfig]).config == config


def test_prices_may_be_text():
    loaded = load(leaf("CostTermination", "stopwhen.conditions", max_usd="1.5", prices={"m": ["2.5", "10"]}))
    assert repr(loaded) == "CostTermination(1.5, prices={'m': (2.5, 10)})"
