"""A second opinion on a stop: `confirmed_by`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import anyio

from .. import _validate
from .._compat import AnyCondition, Message
from ._builtin import shown_arguments
from ._combinators import Combinator
from ._composite import require_stops
from ._node import Measure, Node
from ._record import ALREADY_TERMINATED, StopRecord
from ._styles import has_stock_rule
from ._traits import Traits, traits_of
from ._tree import children_of, conditions_in


class ConfirmedTermination(Combinator, module="stopwhen.base"):
    """Stop if `ask` agrees with a condition's firing, and otherwise reset the condition. `confirmed_by()` builds this.

    A firing of the condition only opens a question. The plan calls `confirm` once it is clear that the run would go on.
    """

    def __init__(
        self, condition: AnyCondition, ask: Callable[[StopRecord, list[Message]], object], last: int = 20
    ) -> None:
        self._conditions = (_validate.condition("condition", condition),)
        require_stops([condition], "confirmed_by()")
        if any(map(_outlasts_reset, conditions_in(condition))):
            raise ValueError(
                f"confirmed_by() needs a condition that a reset clears, got {condition!r:.200}. Use a limit above 0 on "
                "the run's own spend, as in `CostTermination(1).confirmed_by(ask)`, and join the other with `|`."
            )
        self._ask: Callable[..., object] = _validate.function("ask", ask, "stop", "messages")
        self._last = _validate.count("last", last, least=0)
        self.traits = Traits(confirms_with=self._last)

    async def confirm(self, node: Node, latest: Sequence[Message]) -> None:
        """Ask about the condition's firing. A plain function runs in a thread, so that a deadline can end the wait."""
        (child,) = node.children
        assert child.record is not None
        arguments = child.record, list(latest)[-self._last :] if self._last else []
        ask, is_async = functools.partial(self._ask, *arguments), inspect.iscoroutinefunction(self._ask)
        answer = ask() if is_async else await anyio.to_thread.run_sync(ask, abandon_on_cancel=True)
        self.take_answer(node, await answer if inspect.isawaitable(answer) else answer)

    def take_answer(self, node: Node, answer: object) -> None:
        """Fire if the answer is truthy, with it as the reason if it is a string. Otherwise reset the condition."""
        node.count += 1
        if not answer:
            node.children[0].rearm()
            return
        super().settle(node)
        if node.record is not None and isinstance(answer, str):
            node.record = node.record.replace(reason=answer)

    def settle(self, node: Node) -> None:
        if node.children[0].record is ALREADY_TERMINATED:
            node.record = ALREADY_TERMINATED

    def deciding(self, node: Node, *, so_far: bool) -> Sequence[Node]:
        return ()

    def restarts(self, index: int) -> bool:
        return True

    def measure(self, node: Node, fractions: list[float]) -> Measure:
        return Measure(f"confirmed by {getattr(self._ask, '__name__', 'a function')}", node.count, None, fractions[0])

    def express(self, operands: list[str]) -> str:
        return self.as_method_call(operands, f"confirmed_by({shown_arguments(self)})")

    def _to_config(self) -> NoReturn:
        raise NotImplementedError(
            f"Cannot dump {self!r:.200}: a function has no config. Add confirmed_by() after loading."
        )


def _outlasts_reset(condition: Any) -> bool:
    """Say whether a condition would fire again straight after a reset, as a budget or a limit of 0 does."""
    is_stock_leaf = has_stock_rule(condition) and not children_of(condition)
    return traits_of(condition).outlasts_reset or (is_stock_leaf and condition.progress().limit == 0)
