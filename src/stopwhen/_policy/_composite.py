"""Conditions made of other conditions: `|`, `&`, `then`, `times`, `only_from` and the quorum."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeVar, cast

from pydantic import BaseModel, create_model

from .. import _validate
from .._compat import AnyCondition, ComponentModel, Message, autogen_name
from . import _config, _nodes
from ._builtin import BuiltIn, require_own_config
from ._compile import compile_tree
from ._fold import fold
from ._hooks import CompositeHooks, children_of
from ._plan import Plan
from ._progress import Progress
from ._record import Verdict, operands_of, operator_of
from ._reset import Reset

_Self = TypeVar("_Self", bound="Composite")


class Composite(BuiltIn, CompositeHooks):
    _stopwhen_plan: Plan | None = None

    def __init_subclass__(cls, *, module: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(module=module, **kwargs)
        if module is not None:
            schema = cls.component_config_schema
            cls.component_config_schema = create_model(
                schema.__name__, __base__=schema, conditions=(list[ComponentModel], ...)
            )

    def _stopwhen_rule(self, messages: Sequence[Message]) -> Verdict:
        plan = self._stopwhen_plan or own_plan(self)
        return plan.step_alone(messages) if plan.steers or plan.actions else plan.step(messages)

    def _stopwhen_reached(self) -> bool:
        plan = self._stopwhen_plan or own_plan(self)
        return self._terminated or (plan.root.record is not None if plan.started else plan.is_terminated())

    def _stopwhen_clear(self) -> Iterable[Reset]:
        return own_plan(self).reset()

    def _stopwhen_copied(self, original: Any) -> None:
        super()._stopwhen_copied(original)
        self.__dict__.pop("_stopwhen_plan", None)

    def _stopwhen_expression(self, operands: list[str]) -> str | None:
        """None for an operator."""
        return None

    def progress(self) -> Progress:
        return own_plan(self).progress()

    def __repr__(self) -> str:
        root: AnyCondition = self
        return fold(root, children_of, _express)

    def _to_config(self) -> BaseModel:
        if not operator_of(self):
            require_own_config(self, Composite)
        children = [_config.dump_child(child) for child in self._conditions]
        schema: type[BaseModel] = self._stopwhen_builtin.component_config_schema
        return schema.model_construct(conditions=children, **self._stopwhen_json_arguments())

    @classmethod
    def _from_config(cls: type[_Self], config: Any) -> _Self:
        options = dict(config)
        conditions = [_config.load_child(child) for child in options.pop("conditions")]
        if "conditions" in cls._stopwhen_stored_as:
            options["conditions"], conditions = conditions, []
        elif cls._stopwhen_stored_as and len(conditions) != len(cls._stopwhen_stored_as):
            raise ValueError(
                f"{cls.__name__} takes {len(cls._stopwhen_stored_as)} in `conditions`, got {len(conditions)}."
            )
        return cls(*conditions, **options)


def can_stop(condition: AnyCondition) -> bool:
    return getattr(condition, "_stopwhen_can_stop", True)


def require_stops(conditions: Iterable[AnyCondition], where: str) -> None:
    for condition in conditions:
        if not can_stop(condition):
            raise ValueError(
                f"{condition!r:.200} never stops a run, so {where} would wait for it for ever. Join it to the rest "
                "with `|`, as in `a.notify(f) | a.wrap_up()`, or put the action last, as in `(a & b).nudge(text)`."
            )


def own_plan(composite: Composite) -> Plan:
    # Compiled on first use, so that building a long chain does not compile every prefix.
    if composite._stopwhen_plan is None:
        composite._stopwhen_plan = Plan(compile_tree(composite, open_root=True))
    return composite._stopwhen_plan


def plan_of(policy: AnyCondition) -> Plan:
    is_plain = isinstance(policy, Composite) and not policy._stopwhen_overrides
    return own_plan(cast(Composite, policy)) if is_plain else Plan(compile_tree(policy))


class _Operator(Composite):
    _stopwhen_operator: ClassVar[str]

    def __init__(self, *conditions: AnyCondition) -> None:
        flat: list[AnyCondition] = []
        stack = list(reversed(_validate.conditions(conditions)))
        while stack:
            condition = stack.pop()
            if operator_of(condition) != self._stopwhen_operator:
                flat.append(condition)
            elif isinstance(condition, _Operator):
                flat.extend(condition._conditions)
            else:  # AutoGen's composites nest
                stack.extend(reversed(operands_of(condition)))
        self._conditions = tuple(flat)
        if self._stopwhen_operator == "&":
            require_stops(conditions, "`&`")
        elif not any(map(can_stop, conditions)):
            self._stopwhen_can_stop = False

    def _stopwhen_node(self, children: Sequence[_nodes.Node]) -> _nodes.Node:
        return _nodes.Quorum(self, children, 1 if self._stopwhen_operator == "|" else len(children))


class OrTerminationCondition(_Operator, module="stopwhen.base"):
    """Fires when any of its conditions does."""

    _stopwhen_operator = "|"


class AndTerminationCondition(_Operator, module="stopwhen.base"):
    """Fires when all of its conditions have, in the same batch or in different ones."""

    _stopwhen_operator = "&"


class OrTermination(OrTerminationCondition):
    """`OrTerminationCondition`, given a list."""

    _stopwhen_operator = "|"

    def __init__(self, conditions: Iterable[AnyCondition]) -> None:
        super().__init__(*_validate.conditions(conditions))


class AndTermination(AndTerminationCondition):
    """`AndTerminationCondition`, given a list."""

    _stopwhen_operator = "&"

    def __init__(self, conditions: Iterable[AnyCondition]) -> None:
        super().__init__(*_validate.conditions(conditions))


class ThenTermination(Composite, module="stopwhen.base"):
    """`first.then(second)`: `second` starts with the batch after the one in which `first` fired."""

    _stopwhen_stored_as: ClassVar = {"first": None, "second": None}

    def __init__(self, first: AnyCondition, second: AnyCondition) -> None:
        self._conditions = (_validate.condition("first", first), _validate.condition("The argument of then()", second))
        require_stops([first], "then()")
        self._stopwhen_can_stop = can_stop(second)

    def _stopwhen_node(self, children: Sequence[_nodes.Node]) -> _nodes.Node:
        return _nodes.Then(self, children)

    def _stopwhen_has_own_timeline(self, index: int) -> bool:
        return index == 1

    def _stopwhen_expression(self, operands: list[str]) -> str:
        return f"{bracketed(self._conditions[0], operands[0])}.then({operands[1]})"


class TimesTermination(Composite, module="stopwhen.base"):
    """`condition.times(count)`: its `count`-th firing. It is reset between firings."""

    _stopwhen_stored_as: ClassVar = {"condition": None}

    def __init__(self, condition: AnyCondition, count: int) -> None:
        self._conditions = (_validate.condition("condition", condition),)
        require_stops([condition], "times()")
        self._count = _validate.count("count", count)

    def _stopwhen_node(self, children: Sequence[_nodes.Node]) -> _nodes.Node:
        return _nodes.Times(self, children, self._count)

    def _stopwhen_has_own_timeline(self, index: int) -> bool:
        return True

    def _stopwhen_expression(self, operands: list[str]) -> str:
        return f"{bracketed(self._conditions[0], operands[0])}.times({self._count})"


class OnlyFromTermination(Composite, module="stopwhen.base"):
    """`condition.only_from(sources)`: it sees only those sources' messages."""

    _stopwhen_stored_as: ClassVar = {"condition": None}

    def __init__(self, condition: AnyCondition, sources: str | Iterable[str]) -> None:
        self._conditions = (_validate.condition("condition", condition),)
        self._stopwhen_can_stop = can_stop(condition)
        self._sources = _validate.names("sources", sources)

    def _stopwhen_node(self, children: Sequence[_nodes.Node]) -> _nodes.Node:
        return _nodes.OnlyFrom(self, children, self._sources)

    def _stopwhen_sources(self) -> frozenset[str]:
        return frozenset(self._sources)

    def _stopwhen_expression(self, operands: list[str]) -> str:
        return f"{bracketed(self._conditions[0], operands[0])}.only_from({', '.join(map(repr, self._sources))})"


class QuorumTermination(Composite, module="stopwhen.conditions"):
    """Fires once at least `needed` of its conditions have, in the same batch or in different ones."""

    _stopwhen_stored_as: ClassVar = {"conditions": None}

    def __init__(self, needed: int, conditions: Iterable[AnyCondition]) -> None:
        self._needed = _validate.count("needed", needed)
        self._conditions = _validate.conditions(conditions)
        if needed > len(self._conditions):
            raise ValueError(
                f"needed is {needed}, but there are only {len(self._conditions)} conditions, so it could never fire. "
                "Lower it, or add conditions."
            )
        if sum(map(can_stop, self._conditions)) < needed:
            require_stops(self._conditions, "a quorum")
        if len(set(map(id, self._conditions))) < len(self._conditions):
            raise ValueError(
                f"conditions lists one instance twice, which would give it two votes: {self._conditions!r:.200}. "
                "Make each voter its own, as in `approve.only_from(name)`."
            )

    def _stopwhen_node(self, children: Sequence[_nodes.Node]) -> _nodes.Node:
        return _nodes.Quorum(self, children, self._needed)

    def _stopwhen_expression(self, operands: list[str]) -> str:
        return f"{type(self).__name__}({self._needed}, [{', '.join(operands)}])"


def _express(condition: AnyCondition, parts: list[str]) -> str:
    if not parts:
        name = autogen_name(type(condition))
        return repr(condition) if name is None else f"autogen_agentchat.conditions.{name}(...)"
    if isinstance(condition, Composite) and (expression := condition._stopwhen_expression(parts)):
        return expression
    operator = operator_of(condition)
    if operator is None or len(parts) == 1:
        return f"{type(condition).__name__}({', '.join(parts)})"
    return f" {operator} ".join(map(bracketed, children_of(condition), parts))


def bracketed(condition: AnyCondition, expression: str) -> str:
    return f"({expression})" if len(operands_of(condition)) > 1 else expression
