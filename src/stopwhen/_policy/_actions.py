"""What a condition can do besides a plain stop: `wrap_up`, `nudge` and `notify`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import ClassVar, NoReturn

from .. import _validate
from .._compat import AnyCondition
from . import _nodes
from ._composite import Composite, bracketed, require_stops
from ._fold import fold
from ._hooks import children_of
from ._record import StopRecord

WRAP_UP = (
    "You have reached the limit for this task, and can call no more tools. Give your final answer now, from what you "
    "have found so far. Say briefly what is left undone."
)
GRACE_SECONDS = 30


class _Acting(Composite):
    _stopwhen_stored_as: ClassVar = {"condition": None}
    _stopwhen_method: ClassVar[str]

    def _stopwhen_act_on(self, condition: AnyCondition) -> None:
        self._conditions = (_validate.condition("condition", condition),)
        require_stops([condition], f"{self._stopwhen_method}()")

    def _stopwhen_expression(self, operands: list[str]) -> str:
        return f"{bracketed(self._conditions[0], operands[0])}.{self._stopwhen_method}({self._stopwhen_shown()})"


class WrapUpTermination(_Acting, module="stopwhen.base"):
    """`condition.wrap_up()`: before it stops the run, the model gets one last call to answer in."""

    _stopwhen_method = "wrap_up"

    def __init__(self, condition: AnyCondition, text: str | None = None, grace: float = GRACE_SECONDS) -> None:
        self._stopwhen_act_on(condition)
        self._text = None if text is None else _instruction(text)
        self._grace = _validate.limit("grace", grace, fix="Pass the seconds that the last call may take.")

    def _stopwhen_node(self, children: Sequence[_nodes.Node]) -> _nodes.Node:
        return _nodes.WrapUp(self, children, self._text or WRAP_UP, float(self._grace))


class _Aside(_Acting):
    _stopwhen_can_stop = False
    _repeat: bool

    def _stopwhen_act_on(self, condition: AnyCondition) -> None:
        super()._stopwhen_act_on(condition)
        if fold(condition, children_of, lambda part, inside: any(inside) or isinstance(part, WrapUpTermination)):
            raise ValueError(
                f"{self._stopwhen_method}() never stops a run, so the wrap_up() in {condition!r:.200} would be lost. "
                f"Join the two with `|`, as in `a.{self._stopwhen_method}(...) | a.wrap_up()`."
            )

    def _stopwhen_repeats(self, repeat: bool) -> bool:
        """Of a condition that a reset leaves met, it would act without end."""
        condition = self._conditions[0]
        if _validate.flag("repeat", repeat) and fold(condition, children_of, _outlasts_reset):
            raise ValueError(
                f"repeat=True needs a condition that a reset clears, got {condition!r:.200}. Leave it out, or repeat "
                "on the run's own spend, as in `CostTermination(1).notify(f, repeat=True)`."
            )
        return repeat

    def _stopwhen_has_own_timeline(self, index: int) -> bool:
        return self._repeat


class NudgeTermination(_Aside, module="stopwhen.base"):
    """`condition.nudge(text)`: the next model call carries a note, and the run goes on."""

    _stopwhen_method = "nudge"

    def __init__(self, condition: AnyCondition, text: str, repeat: bool = False) -> None:
        self._stopwhen_act_on(condition)
        self._text, self._repeat = _instruction(text), self._stopwhen_repeats(repeat)

    def _stopwhen_node(self, children: Sequence[_nodes.Node]) -> _nodes.Node:
        return _nodes.Action(self, children, self._repeat, self._text)


class NotifyTermination(_Aside, module="stopwhen.base"):
    """`condition.notify(callback)`: the callback gets the record, and the run goes on."""

    _stopwhen_method = "notify"
    _stopwhen_shared = ("_callback",)

    def __init__(self, condition: AnyCondition, callback: Callable[[StopRecord], object], repeat: bool = False) -> None:
        self._stopwhen_act_on(condition)
        try:
            inspect.signature(callback).bind(None)
        except TypeError:
            raise TypeError(
                f"callback must be a function of one argument, got {_validate.shown(callback)}. "
                "Write `lambda stop: ...`."
            ) from None
        except ValueError:
            pass  # some C functions have no signature
        if inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback):
            raise TypeError(f"callback would never run, got {_validate.shown(callback)}. Take out its `yield`.")
        self._callback, self._repeat = callback, self._stopwhen_repeats(repeat)

    def _stopwhen_node(self, children: Sequence[_nodes.Node]) -> _nodes.Node:
        return _nodes.Action(self, children, self._repeat)

    def _stopwhen_rehearse(self) -> None:
        self._callback = lambda record: None

    def _to_config(self) -> NoReturn:
        raise NotImplementedError(f"Cannot dump {self!r:.200}: a function has no config. Add notify() after loading.")


def _outlasts_reset(part: AnyCondition, inside: list[bool]) -> bool:
    return any(inside) or bool(getattr(part, "_stopwhen_outlasts_reset", False))


def _instruction(text: str) -> str:
    if not _validate.text("text", text).strip():
        raise ValueError(f"text must not be blank, got {_validate.shown(text)}. Pass what the model should be told.")
    return text
