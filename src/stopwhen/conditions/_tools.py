from collections.abc import Sequence

from .. import _validate
from ..base import StopRecord
from ..base._builtin import BuiltIn
from ..messages import Message
from ._tool_results import tool_results


class FunctionCallTermination(BuiltIn, module=__package__):
    """Stop when the tool `function_name` has been executed."""

    mid_turn = True

    def __init__(self, function_name: str) -> None:
        self._function_name = _validate.text("function_name", function_name)

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        for result in tool_results(messages):
            if result.name == self._function_name:
                reason = f"Function '{self._function_name}' was executed."
                return self._stop(reason, observed=result.name, source=result.source)
        return None
