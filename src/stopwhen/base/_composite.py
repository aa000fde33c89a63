"""What every condition made of other conditions shares."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, create_model

from .._compat import AnyCondition, ComponentModel, autogen_name
from ..messages import Message
from . import _compile, _config, _plan, _reset
from ._builtin import BuiltIn
from ._condition import Verdict
from ._fold import fold
from ._nodes import Node
from ._progress import Progress
from ._record import operands_of, operator_of

_Self = TypeVar("_Self", bound="Composite")


def checked(argument: str, value: object) -> AnyCondition:
    if isinstance(value, AnyCondition):
        return value
    if isinstance(value, type):
        fix = f"Create an instance: {value.__name__}(...)."
    elif isinstance(value, str):
        fix = f"To stop on a text, use TextMentionTermination({value!r})."
    elif callable(value):
        fix = "Wrap a function in FunctionalTermination(...)."
    else:
        fix = "Pass a condition, such as MaxMessageTermination(10)."
    raise TypeError(f"{argument} must be a termination condition, got {value!r}. {fix}")


def checked_list(conditions: Iterable[object]) -> tuple[AnyCondition, ...]:
    if isinstance(conditions, str) or not isinstance(conditions, Iterable):
        raise TypeError(f"conditions must be a list of conditions, got {conditions!r}. Put them in [...].")
    listed = tuple(checked(f"conditions[{index}]", condition) for index, condition in enumerate(conditions))
    if not listed:
        raise ValueError("conditions is empty, so there is nothing to stop on. Pass at least one condition.")
    return listed


def children_of(condition: AnyCondition) -> Sequence[AnyCondition]:
    return condition._conditions if isinstance(condition, Composite) else operands_of(condition)


class Composite(BuiltIn):
    _conditions: tuple[AnyCondition, ...]
    _may_wait = True
    _compiled: _plan.Plan | None = None
    #: Whether the repr needs brackets as an operand.
    _infix: ClassVar[bool] = False

    def __init_subclass__(cls, *, module: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(module=module, **kwargs)
        if module is not None:
            schema = cls.component_config_schema
            cls.component_config_schema = create_model(
                schema.__name__, __base__=schema, conditions=(list[ComponentModel], ...)
            )

    @classmethod
    def _build(cls: type[_Self], conditions: Sequence[AnyCondition], options: dict[str, Any]) -> _Self:
        expected = sum(name is None for name in cls._stored_as.values())
        if expected and len(conditions) != expected:
            raise ValueError(f"{cls.__name__} takes {expected} in `conditions`, got {len(conditions)}.")
        return cls(*conditions, **options)

    def _node(self, children: Sequence[Node]) -> Node:
        raise NotImplementedError

    def _has_own_timeline(self, index: int) -> bool:
        """Whether that child starts later than this composite, or is reset on its own."""
        return False

    def _admitted_sources(self) -> frozenset[str] | None:
        return None

    def _expression(self, operands: list[str]) -> str:
        raise NotImplementedError

    def _own_plan(self) -> _plan.Plan:
        # Compiled on first use, so that building a long chain does not compile every prefix.
        if self._compiled is None:
            self._compiled = _plan.Plan(_compile.compile_tree(self, open_root=True))
        return self._compiled

    def _rule(self, messages: Sequence[Message]) -> Verdict:
        return (self._compiled or self._own_plan()).step(messages)

    def _reached(self) -> bool:
        return self._terminated or (self._compiled or self._own_plan()).is_terminated()

    def _clear(self) -> Iterable[_reset.Reset]:
        return self._own_plan().reset()

    def progress(self) -> Progress:
        return self._own_plan().progress()

    def __repr__(self) -> str:
        root: AnyCondition = self
        return fold(root, children_of, _express)

    def _to_config(self) -> BaseModel:
        if not operator_of(self):
            self._require_own_config(Composite)
        children = [_config.dump_child(child) for child in self._conditions]
        return self._builtin.component_config_schema.model_construct(conditions=children, **self._json_arguments())

    @classmethod
    def _from_config(cls: type[_Self], config: Any) -> _Self:
        options = dict(config)
        return cls._build([_config.load_child(child) for child in options.pop("conditions")], options)


def _express(condition: AnyCondition, parts: list[str]) -> str:
    if not parts:
        name = autogen_name(condition)
        return repr(condition) if name is None else f"autogen_agentchat.conditions.{name}(...)"
    if isinstance(condition, Composite) and not condition._infix:
        return condition._expression(parts)
    operands = [bracketed(child, part) for child, part in zip(children_of(condition), parts, strict=True)]
    operator = operator_of(condition)
    if operator is None or len(parts) == 1:
        return f"{type(condition).__name__}({', '.join(parts)})"
    return f" {operator} ".join(operands)


def bracketed(condition: AnyCondition, expression: str) -> str:
    return f"({expression})" if len(operands_of(condition)) > 1 else expression
