"""What a condition can do besides a plain stop: `wrap_up`, `nudge` and `notify`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import ClassVar, NoReturn

from .. import _validate
from .._compat import AnyCondition
from ._builtin import shown_arguments
from ._combinators import Combinator
from ._composite import require_stops
from ._copy import rehearsing
from ._node import Measure, Node
from ._record import ALREADY_TERMINATED, StopRecord, record_of
from ._traits import Traits, traits_of
from ._tree import conditions_in

WRAP_UP = (
    "You have reached the limit for this task, and can call no more tools. Give your final answer now, from what you "
    "have found so far. Say briefly what is left undone."
)
GRACE_SECONDS = 30


class WrapUpTermination(Combinator, module="stopwhen.base"):
    """Give the model one last call to answer in, before the condition stops a run. `wrap_up()` builds this."""

    def __init__(self, condition: AnyCondition, text: str | None = None, grace: float = GRACE_SECONDS) -> None:
        self._conditions = (_validate.condition("condition", condition),)
        require_stops([condition], "wrap_up()")
        self._text = None if text is None else _instruction(text)
        self._grace = _validate.limit("grace", grace, fix="Pass the seconds that the last call may take.")
        self.traits = Traits(grace=float(self._grace))

    def settle(self, node: Node) -> None:
        if node.record is None:
            super().settle(node)
            if node.record is not None and node.record is not ALREADY_TERMINATED:
                node.record = node.record.replace(instruction=self.instruction)

    @property
    def instruction(self) -> str:
        """What the model is told in its last call."""
        return self._text or WRAP_UP

    def measure(self, node: Node, fractions: list[float]) -> Measure:
        return Measure("wrap up", None, None, fractions[0])

    def express(self, operands: list[str]) -> str:
        text = "" if self._text is None else f"text={self._text!r}"
        grace = "" if self._grace == GRACE_SECONDS else f"grace={self._grace!r}"
        return self.as_method_call(operands, f"wrap_up({', '.join(filter(None, [text, grace]))})")


class _Aside(Combinator):
    """A nudge or a notification. It never fires: each firing of its condition becomes `due`, for the run to act on."""

    method: ClassVar[str]

    def __init__(self, condition: AnyCondition, repeat: bool) -> None:
        self._conditions = (_validate.condition("condition", condition),)
        require_stops([condition], f"{self.method}()")
        inside = [traits_of(part) for part in conditions_in(condition)]
        if any(traits.grace is not None for traits in inside):
            raise ValueError(
                f"{self.method}() never stops a run, so the wrap_up() in {condition!r:.200} would be lost. "
                f"Join the two with `|`, as in `a.{self.method}(...) | a.wrap_up()`."
            )
        self._repeat = _validate.flag("repeat", repeat)
        if self._repeat and any(traits.outlasts_reset for traits in inside):
            raise ValueError(
                f"repeat=True needs a condition that a reset clears, got {condition!r:.200}. Leave it out, or repeat "
                "on the run's own spend, as in `CostTermination(1).notify(f, repeat=True)`."
            )

    def settle(self, node: Node) -> None:
        (child,) = node.children
        if child.record is None or not self.waiting_on(node) or (node.count and child.record is ALREADY_TERMINATED):
            return
        node.count += 1
        if child.record is ALREADY_TERMINATED:
            node.due.append(record_of(child.condition, "The condition was met before the run began", "stopwhen"))
            return
        node.due.append(child.record)
        if node.traits.note is not None:
            node.unreported.append(child.record)
        if self._repeat:
            child.rearm()

    def waiting_on(self, node: Node) -> Sequence[Node]:
        return node.children if self._repeat or not node.count else ()

    def deciding(self, node: Node, *, so_far: bool) -> Sequence[Node]:
        return ()

    def restarts(self, index: int) -> bool:
        return self._repeat

    def measure(self, node: Node, fractions: list[float]) -> Measure:
        return Measure(self.method, node.count, None if self._repeat else 1, fractions[0])

    def express(self, operands: list[str]) -> str:
        return self.as_method_call(operands, f"{self.method}({shown_arguments(self)})")


class NudgeTermination(_Aside, module="stopwhen.base"):
    """Add a note to the next model call when the condition fires, and let the run go on. `nudge()` builds this."""

    method = "nudge"

    def __init__(self, condition: AnyCondition, text: str, repeat: bool = False) -> None:
        super().__init__(condition, repeat)
        self._text = _instruction(text)
        self.traits = Traits(can_stop=False, note=self._text)


class NotifyTermination(_Aside, module="stopwhen.base"):
    """Give the record to a callback when the condition fires, and let the run go on. `notify()` builds this."""

    method = "notify"

    def __init__(self, condition: AnyCondition, callback: Callable[[StopRecord], object], repeat: bool = False) -> None:
        super().__init__(condition, repeat)
        self._callback = _validate.function("callback", callback, "stop")
        if inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback):
            raise TypeError(f"callback would never run, got {_validate.shown(callback)}. Take out its `yield`.")
        self.traits = Traits(can_stop=False, callback=callback)

    def __copy__(self) -> NotifyTermination:
        """Copy the notification. A replay's copy calls nothing."""
        twin = super().__copy__()
        if rehearsing.get():
            twin.traits = Traits(can_stop=False, callback=lambda stop: None)
        return twin

    def _to_config(self) -> NoReturn:
        raise NotImplementedError(f"Cannot dump {self!r:.200}: a function has no config. Add notify() after loading.")


def _instruction(text: str) -> str:
    if not _validate.text("text", text).strip():
        raise ValueError(f"text must not be blank, got {_validate.shown(text)}. Pass what the model should be told.")
    return text
