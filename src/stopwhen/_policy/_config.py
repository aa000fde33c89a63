"""Convert conditions to and from AutoGen's component format. Loading imports nothing."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from .._compat import AnyCondition, ComponentModel, autogen_name, load_with_autogen
from .._context import Variable, new_variable
from .._validate import did_you_mean, shown
from ._state import state_of
from ._styles import builtin_of
from ._tree import Branch, operands_of, operator_of

#: The classes that `load_component` may build unasked, by provider.
PROVIDERS: dict[str, Any] = {}

#: JSON parsers, pydantic's among them, give up at about three times this depth.
MAX_NESTING = 64

_depth: Variable[int] = new_variable("stopwhen_config_depth", default=0)
#: The custom classes allowed by the `load_component` call in progress. None under AutoGen's loader.
_allowed: Variable[Mapping[str, type] | None] = new_variable("stopwhen_allowed_classes", default=None)


@contextmanager
def _nested() -> Iterator[None]:
    if _depth.get() >= MAX_NESTING:
        raise ValueError(
            f"The config nests conditions more than {MAX_NESTING} deep. "
            "List the operands of one operator side by side in `conditions`."
        )
    with _depth.holding(_depth.get() + 1):
        yield


def _provider_of(kind: Any) -> str:
    return kind.component_provider_override or f"{kind.__module__}.{kind.__qualname__}"


def _can_load(kind: type) -> bool:
    """Say whether a class has a schema and a `_from_config`. The one that `Component` brings only raises."""
    builder = getattr(kind, "_from_config", None)
    is_own = builder is not None and not str(builder.__module__).startswith("autogen_core.")
    return is_own and hasattr(kind, "component_config_schema")


def _has_no_config(kind: type) -> NotImplementedError:
    return NotImplementedError(
        f"Cannot dump {kind.__name__}: it does not say what its config is, or how to load it. Give the class "
        "`component_config_schema`, `_to_config` and `_from_config`."
    )


def _loadable(kind: Any, settings: object) -> dict[str, Any]:
    """Give what `_to_config` returned as a dict, having checked that it would load again."""
    if not _can_load(kind) or not isinstance(settings, BaseModel):
        raise _has_no_config(kind)
    # AutoGen drops every None, and with it those that are required or that override a default.
    fields = type(settings).model_fields.items()
    nones = {name: None for name, field in fields if field.default is not None and getattr(settings, name, 0) is None}
    for by_alias in (False, True):
        config = settings.model_dump(exclude_none=True, by_alias=by_alias) | nones
        try:
            _validated(kind, config)
        except ValueError as error:
            problem = error
        else:
            return config
    raise ValueError(f"Cannot dump {kind.__name__}: what its `_to_config` gives would not load. {problem}")


def dump(condition: Any) -> ComponentModel:
    kind = builtin_of(condition) if operator_of(condition) else type(condition)
    with _nested():
        try:
            settings = condition._to_config()
        except NotImplementedError as error:
            if str(error).startswith("Cannot dump"):
                raise
            raise _has_no_config(kind) from None
    config = _loadable(kind, settings)
    provider = _provider_of(kind)
    if "<locals>" in provider:
        raise TypeError(f"Cannot dump {provider}: it is a local class. Define it at module level.")
    return ComponentModel(
        provider=provider,
        component_type=kind.component_type,
        version=kind.component_version,
        component_version=kind.component_version,
        description=kind.component_description or inspect.cleandoc(kind.__doc__ or "").split("\n\n")[0] or None,
        label=state_of(condition).label or kind.component_label or kind.__name__,
        config=config,
    )


def dump_child(condition: Any) -> ComponentModel:
    """Dump a condition inside a composite. One of AutoGen's is dumped as ours, because its config loses arguments."""
    name = autogen_name(type(condition))
    if name is None:
        try:
            model = _as_model(condition.dump_component())
        except (TypeError, ValueError) as error:
            if type(condition).dump_component.__module__.startswith(("stopwhen.", "autogen_core.")):
                raise
            raise _has_no_config(type(condition)) from error
        if model.provider == _provider_of(type(condition)) and not _can_load(type(condition)):
            raise _has_no_config(type(condition))
        return model
    if operator_of(condition):
        return dump(PROVIDERS[f"stopwhen.base.{name}"](*operands_of(condition)))
    ours = PROVIDERS[f"stopwhen.conditions.{name}"]
    attributes = {key.lstrip("_"): value for key, value in vars(condition).items()}
    attributes.setdefault("text", attributes.get("termination_text"))
    arguments = {key: attributes[key] for key in ours.component_config_schema.model_fields if key in attributes}
    return dump(ours(**arguments))


def load(model: ComponentModel | dict[str, Any], expected: type, allow: Iterable[type]) -> Any:
    """Build the condition in a config, which must be an `expected`. Of custom classes, only those allowed load."""
    allowed = dict(_allowed.get() or {})
    if isinstance(allow, str | type) or not isinstance(allow, Iterable):
        raise TypeError(f"allow must be a list of classes, got {shown(allow)}. Write allow=[MyCondition].")
    for kind in (*_own_classes(expected), *allow):
        if not (isinstance(kind, type) and issubclass(kind, AnyCondition)):
            raise TypeError(f"allow must list condition classes, got {shown(kind)}. Pass the class itself.")
        allowed[_provider_of(kind)] = kind
    with _allowed.holding(allowed):
        condition = load_child(_as_model(model))
    if not isinstance(condition, expected):
        raise TypeError(
            f"The config holds a {type(condition).__name__}, not a {expected.__name__}. "
            "Load it with TerminationCondition.load_component."
        )
    return condition


def _own_classes(expected: type) -> Iterator[type]:
    """Yield `expected` and its subclasses if it is a user's class, since to name a class is to allow it."""
    is_ours = expected.__module__.startswith(("stopwhen.", "autogen_agentchat."))
    if issubclass(expected, AnyCondition) and not is_ours:
        yield expected
        for subclass in expected.__subclasses__():
            yield from _own_classes(subclass)


def _as_model(model: object) -> ComponentModel:
    if isinstance(model, ComponentModel):
        return model
    if not isinstance(model, Mapping):
        if hasattr(model, "read") or isinstance(model, os.PathLike):
            fix = "Read the file first, with json.load."
        elif isinstance(model, str | bytes):
            fix = "Parse JSON text first, with json.loads."
        else:
            fix = "Pass what one condition's dump_component() gave."
        # Only the type: the text of a team's config may hold a key.
        raise TypeError(f"model must be a ComponentModel or a dict, got a {type(model).__name__}. {fix}")
    _reject_unknown_keys("A component", model, ComponentModel.model_fields)
    try:
        return ComponentModel.model_validate(dict(model))
    except ValidationError as error:
        raise ValueError(f"Not a component config: {_problems(error)}.") from None


def load_child(model: ComponentModel) -> AnyCondition:
    """Build one condition of a config, under the rules of the `load` that is in progress."""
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
        raise _unknown_provider(model, [*PROVIDERS, *(allowed or ())])
    if model.label and model.label not in (type(condition).__name__, provider.rpartition(".")[2]):
        state_of(condition).label = model.label
    return condition


def _unknown_provider(model: ComponentModel, known: list[str]) -> ValueError:
    provider = shown(model.provider)
    if model.component_type == "team" or "participants" in model.config:
        return ValueError(
            f"This is the config of a team, {provider}, not of a condition. "
            "Pass its config['config']['termination_condition'], or load it with AutoGen's Team.load_component."
        )
    if model.component_type not in (None, "termination"):
        return ValueError(
            f"{provider} has component_type {shown(model.component_type)}. Pass the config of a condition, "
            "whose type is 'termination'."
        )
    name = model.provider.rpartition(".")[2]
    if model.provider.startswith("stopwhen.integrations.redis.") and "RedisExternalTermination" not in str(known):
        return ValueError(f"Load {provider} inside `with stopwhen.integrations.redis.loading_with(client):`.")
    by_name = {other.rpartition(".")[2]: other for other in known}
    hint = f" Did you mean {by_name[name]!r}?" if name in by_name else did_you_mean(name, by_name)
    if hint and model.provider.startswith(("stopwhen.", "autogen_agentchat.", name)):
        return ValueError(f"Unknown provider {provider}.{hint}")
    return ValueError(
        f"Unknown provider {provider}. No module is imported because a config names it: "
        f"if the class is yours, pass it as load_component(config, allow=[TheClass]).{hint}"
    )


def _build(kind: Any, model: ComponentModel) -> Any:
    name = kind.__name__
    if model.component_type not in (None, kind.component_type):
        raise ValueError(
            f"{name} has component_type {shown(model.component_type)}. It must be {kind.component_type!r}."
        )
    version = model.component_version or kind.component_version
    if version > kind.component_version:
        raise ValueError(
            f"The config of {name} has version {shown(version)}, and this release reads up to "
            f"{kind.component_version}. Upgrade the package that defines it."
        )
    if not _can_load(kind):
        raise TypeError(f"{name} cannot be loaded. Give the class `component_config_schema` and `_from_config`.")
    if version < kind.component_version:
        with suppress(NotImplementedError):
            if hasattr(kind, "_from_config_past_version"):
                return kind._from_config_past_version(model.config, version)
        raise ValueError(
            f"The config of {name} has version {shown(version)}, and the class is at {kind.component_version}. "
            "To read older ones, it needs `_from_config_past_version`."
        )
    return kind._from_config(_validated(kind, model.config))


def _validated(kind: Any, stored: Mapping[str, Any]) -> Any:
    """Give a stored config as an instance of the class's schema. Raises ValueError if it does not fit."""
    name, schema, config = kind.__name__, kind.component_config_schema, dict(stored)
    if schema.model_config.get("extra") != "allow":
        known = {
            *schema.model_fields,
            *schema.model_computed_fields,
            *(field.alias for field in schema.model_fields.values() if field.alias),
        }
        _reject_unknown_keys(name, config, known)
    if issubclass(kind, Branch) and isinstance(config.get("conditions"), list):
        config["conditions"] = [_as_model(child) for child in config["conditions"]]
    try:
        return schema.model_validate(config)
    except ValidationError as error:
        raise ValueError(f"Bad config for {name}: {_problems(error)}.") from None


def _reject_unknown_keys(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    unknown = [key for key in given if key not in known]
    if unknown:
        raise ValueError(f"{owner} has no config key {shown(unknown[0])}. Remove it, or use one of: {sorted(known)}.")


def _problems(error: ValidationError) -> str:
    problems = {
        str(problem["loc"][0] if problem["loc"] else "config"): (
            "is missing" if problem["type"] == "missing" else f"is {shown(problem['input'])} ({problem['msg']})"
        )
        for problem in error.errors()[:5]
    }
    return "; ".join(f"{key} {problem}" for key, problem in problems.items())
