"""Let a conversation that the provider keeps go on after a stop.

The provider learns of a tool's result only with the next request, and refuses any that lacks it. So the results that a
stop has kept from it wait here for the conversation's next run. If that is in another process, the provider's error
names each call, and the call is answered as lost.
"""

from __future__ import annotations

import re
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from agents import ModelResponse, RunItem
from openai import BadRequestError

from ._items import field

Request = dict[str, Any]
_Answer = TypeVar("_Answer")
_LOST = "Error: the run was stopped, and the result of this tool call was not kept. It may have taken effect."
_UNANSWERED = re.compile(r"No tool output found for function call ([\w-]+)")
_MOST_KEPT = 256
#: The results, by the id of the response that asked for them, and by that of its conversation.
_unsent: OrderedDict[str, list[Any]] = OrderedDict()
_lock = threading.Lock()


def keep_unsent_results(items: Sequence[RunItem], response: ModelResponse, conversation_id: str | None) -> None:
    """Remember which of a stopped run's items answer the calls of its last response."""
    if not (key := conversation_id or response.response_id):
        return
    asked = {field(raw, "call_id") or field(raw, "id") for raw in response.output}
    answers = [item for item in items if _call_answered_by(item.raw_item) in asked - {None}]
    if results := [item.to_input_item() for item in answers if item.raw_item not in response.output]:
        with _lock:
            _unsent[key] = results
            if len(_unsent) > _MOST_KEPT:
                _unsent.popitem(last=False)


def _call_answered_by(item: object) -> str | None:
    """Give the id of the call or the request for approval that the item answers, or None."""
    is_result = str(field(item, "type")).endswith("_call_output")
    return field(item, "call_id" if is_result else "approval_request_id")  # type: ignore[no-any-return]


async def with_unsent_results(send: Callable[[Request], Awaitable[_Answer]], request: Request) -> _Answer:
    """Send a request, led by the results that the provider still waits for."""
    if not (key := request.get("conversation_id") or request.get("previous_response_id")):
        return await send(request)
    given = set(map(_call_answered_by, request["input"]))
    results = [result for result in _unsent.get(key, ()) if _call_answered_by(result) not in given]
    while True:
        try:
            answer = await send({**request, "input": [*results, *request["input"]]})
        except BadRequestError as error:
            named = _UNANSWERED.search(error.message)
            if named is None or named[1] in {*given, *map(_call_answered_by, results)}:
                raise
            results.append({"type": "function_call_output", "call_id": named[1], "output": _LOST})
        else:
            if request.get("conversation_id"):  # it has them now, but a response may be continued many times
                with _lock:
                    _unsent.pop(key, None)
            return answer
