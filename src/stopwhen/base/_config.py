"""Conditions to and from AutoGen's component format. Loading imports nothing."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pydantic import ValidationError

from .._compat import AnyCondition, ComponentModel, autogen_name, load_with_autogen
from ._builtin import PROVIDERS
from ._record import operands_of, operator_of

#: JSON parsers, pydantic's among them, give up at about three times this depth.
MAX_NESTING = 64

_depth: ContextVar[int] = ContextVar("stopwhen_config_depth", default=0)
#: The custom classes allowed by the `load_component` call in progress. None under AutoGen's loader.
_allowed: ContextVar[Mapping[str, type] | None] = ContextVar("stopwhen_allowed_classes", default=None)


@contextmanager
def _nested() -> Iterator[None]:
    if _depth.get() >= MAX_NESTING:
        raise ValueError(
            f"The config nests conditions more than {MAX_NESTING} deep. "
            "List the operands of one operator side by side in `conditions`."
        )
    token = _depth.set(_depth.get() + 1)
    try:
        yield
    finally:
        _depth.reset(token)


def _provider_of(kind: Any) -> str:
    return kind.component_provider_override or f"{kind.__module__}.{kind.__qualname__}"


def dump(condition: Any) -> ComponentModel:
    kind = condition._builtin if operator_of(condition) else type(condition)
    with _nested():
        try:
            config = condition._to_config().model_dump(exclude_none=True)
        except NotImplementedError as error:
            if str(error).startswith("Cannot dump"):
                raise
            raise NotImplementedError(
                f"Cannot dump {kind.__name__}: it does not say what its config is. Give the class "
                "`component_config_schema`, `_to_config` and `_from_config`."
            ) from None
    provider = _provider_of(kind)
    if "<locals>" in provider:
        raise TypeError(f"Cannot dump {provider}: it is a local class. Define it at module level.")
    return ComponentModel(
        provider=provider,
        component_type=kind.component_type,
        version=kind.component_version,
        component_version=kind.component_version,
        description=kind.component_description or inspect.cleandoc(kind.__doc__ or "").split("\n\n")[0] or None,
        label=kind.component_label or kind.__name__,
        config=config,
    )


def dump_child(condition: Any) -> ComponentModel:
    """AutoGen's own conditions are dumped as ours, because its configs lose arguments."""
    name = autogen_name(condition)
    if name is None:
        model: ComponentModel = condition.dump_component()
        return model
    if operator_of(condition):
        return PROVIDERS[f"stopwhen.base.{name}"](*operands_of(condition)).dump_component()
    ours = PROVIDERS[f"stopwhen.conditions.{name}"]
    attributes = {key.lstrip("_"): value for key, value in vars(condition).items()}
    attributes.setdefault("text", attributes.get("termination_text"))
    return ours(**{key: attributes[key] for key in ours._parameters if key in attributes}).dump_component()


def load(model: ComponentModel | dict[str, Any], expected: type, allow: Iterable[type]) -> Any:
    allowed = dict(_allowed.get() or {})
    if isinstance(allow, str | type):
        raise TypeError(f"allow must be a list of classes, got {allow!r}. Write allow=[MyCondition].")
    for kind in allow:
        if not (isinstance(kind, type) and issubclass(kind, AnyCondition)):
            raise TypeError(f"allow must list condition classes, got {kind!r}. Pass the class itself.")
        allowed[_provider_of(kind)] = kind
    token = _allowed.set(allowed)
    try:
        condition = load_child(_as_model(model))
    finally:
        _allowed.reset(token)
    if not isinstance(condition, expected):
        raise TypeError(
            f"The config holds a {type(condition).__name__}, not a {expected.__name__}. "
            "Load it with TerminationCondition.load_component."
        )
    return condition


def _as_model(model: object) -> ComponentModel:
    if isinstance(model, ComponentModel):
        return model
    if not isinstance(model, Mapping):
        raise TypeError(f"model must be a ComponentModel or a dict, got {model!r:.80}. Parse JSON text first.")
    _reject_unknown_keys("A component", model, ComponentModel.model_fields)
    try:
        return ComponentModel.model_validate(dict(model))
    except ValidationError as error:
        raise ValueError(f"Not a component config: {_problems(error)}.") from None


def load_child(model: ComponentModel) -> AnyCondition:
    allowed = _allowed.get()
    provider = model.provider
    kind: Any = (allowed or {}).get(provider) or PROVIDERS.get(provider.replace("autogen_agentchat.", "stopwhen.", 1))
    with _nested():
        condition: AnyCondition | None = None
        if kind is not None:
            condition = _build(kind, model)
        elif allowed is None:  # a team is being loaded, and AutoGen's loader has already taken this config on trust
            condition = load_with_autogen(model)
    if condition is None:
        raise ValueError(
            f"Unknown provider {provider!r}. No module is imported because a config names it: "
            "if the class is yours, pass it as load_component(config, allow=[TheClass])."
        )
    return condition


def _build(kind: Any, model: ComponentModel) -> Any:
    name = kind.__name__
    if model.component_type not in (None, kind.component_type):
        raise ValueError(f"{name} has component_type {model.component_type!r}. It must be {kind.component_type!r}.")
    version = model.component_version or kind.component_version
    if version > kind.component_version:
        raise ValueError(
            f"The config of {name} has version {version}, and this release reads up to {kind.component_version}. "
            "Upgrade the package that defines it."
        )
    if not hasattr(kind, "component_config_schema") or not hasattr(kind, "_from_config"):
        raise TypeError(f"{name} cannot be loaded. Give the class `component_config_schema` and `_from_config`.")
    if version < kind.component_version:
        return kind._from_config_past_version(model.config, version)
    schema = kind.component_config_schema
    config = dict(model.config)
    if schema.model_config.get("extra") != "allow":
        known = {*schema.model_fields, *(field.alias for field in schema.model_fields.values() if field.alias)}
        _reject_unknown_keys(name, config, known)
    if hasattr(kind, "_own_plan") and isinstance(config.get("conditions"), list):
        config["conditions"] = [_as_model(child) for child in config["conditions"]]
    try:
        validated = schema.model_validate(config)
    except ValidationError as error:
        raise ValueError(f"Bad config for {name}: {_problems(error)}.") from None
    return kind._from_config(validated)


def _reject_unknown_keys(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    unknown = [key for key in given if key not in known]
    if unknown:
        raise ValueError(f"{owner} has no config key {unknown[0]!r}. Remove it, or use one of: {sorted(known)}.")


def _problems(error: ValidationError) -> str:
    problems = {
        str(problem["loc"][0] if problem["loc"] else "config"): (
            "is missing" if problem["type"] == "missing" else f"is {problem['input']!r:.80} ({problem['msg']})"
        )
        for problem in error.errors()
    }
    return "; ".join(f"{key} {problem}" for key, problem in problems.items())
