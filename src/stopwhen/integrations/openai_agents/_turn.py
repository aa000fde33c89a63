"""One model response with its tools' results, and the items that answer its calls when the turn is cut."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    ItemHelpers,
    MCPApprovalResponseItem,
    ModelResponse,
    RunItem,
    Tool,
    ToolCallOutputItem,
)
from pydantic_core import to_jsonable_python

from ..._compat import FunctionCall
from ..._run._responses import INTERRUPTED, NOT_RUN
from ._items import as_text, field, message_text

#: Calls that this process answers. The provider has already run any other.
_LOCAL = {"function_call", "custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call", "computer_call"}
#: The fields in which the various kinds of call have their arguments.
_ARGUMENTS = ("arguments", "input", "action", "actions", "operation", "queries", "code")


class Outcome(NamedTuple):
    """What a call has given. `tool` is None if the call has not finished in this process."""

    result: object
    failed: bool
    tool: Tool | None = None


class ResponseTurn:
    """One model response, and what its tools have given so far."""

    def __init__(self, agent: Agent[Any], response: ModelResponse) -> None:
        self.agent = agent
        self.calls: list[FunctionCall] = []
        #: The items of the calls that this process answers, by call id.
        self.local: dict[str, Any] = {}
        #: The provider's requests to approve a call of its own, by id.
        self.approvals: dict[str, Any] = {}
        #: The id and the outcome of each call that the provider ran.
        self.hosted: list[tuple[str, Outcome]] = []
        #: The local calls that have started, and those that have finished, by call id.
        self.started: set[str] = set()
        self.finished: dict[str, Outcome] = {}
        texts, thoughts = [], []
        for item in response.output:
            kind = field(item, "type")
            if kind == "message":
                texts.append(message_text(item))
            elif kind == "reasoning":
                thoughts += [field(part, "text") for part in field(item, "summary") or field(item, "content") or ()]
            elif kind == "mcp_approval_request":
                self.approvals[field(item, "id")] = item
            elif kind.endswith("_call"):
                call = _call(item, kind)
                self.calls.append(call)
                if kind in _LOCAL:
                    self.local[call.id] = item
                else:
                    self._ran_at_provider(call.id, item)
            elif kind.endswith("_call_output") and self.local.pop(field(item, "call_id"), None) is not None:
                self._ran_at_provider(field(item, "call_id"), item)
        self.text, self.thought = "\n".join(texts), "\n".join(thoughts)
        has_callbacks = any(field(tool, "on_approval") or field(tool, "on_approval_request") for tool in agent.tools)
        kinds = {field(item, "type") for item in (*self.local.values(), *self.approvals.values())}
        #: Whether a callback may ask a person about one of its calls. Function tools have none.
        self.may_call_back = has_callbacks and bool(kinds - {"function_call"})

    def _ran_at_provider(self, call_id: str, item: object) -> None:
        error, status = field(item, "error"), field(item, "status")
        result = error or field(item, "output") or field(item, "outputs") or field(item, "results") or status or ""
        self.hosted.append((call_id, Outcome(result, failed=bool(error) or status == "failed")))

    def leave_out_answered(self, items: Sequence[RunItem]) -> None:
        """Forget the calls that were answered before the turn paused for an approval."""
        for item in items:
            if item.type in ("tool_call_output_item", "handoff_output_item"):
                self.local.pop(field(item.raw_item, "call_id"), None)
            elif item.type == "mcp_approval_response_item":
                self.approvals.pop(field(item.raw_item, "approval_request_id"), None)

    def unfinished_calls_of(self, tool: Tool) -> list[str]:
        """Give the open calls of a shell, patch or computer tool, in the order in which they run."""
        kind = "computer_call" if tool.name.startswith("computer") else f"{field(tool, 'type') or tool.name}_call"
        return [key for key, item in self.local.items() if key not in self.finished and field(item, "type") == kind]

    def name_of(self, call_id: str) -> str:
        return next(call.name for call in self.calls if call.id == call_id)

    def handoff_call(self) -> str | None:
        """Give the first handoff's call, which is the one that the SDK follows."""
        names = _handoff_names(self.agent)
        return next((call.id for call in self.calls if call.name in names and call.id in self.local), None)

    def outcome(self, call_id: str, *, keep_result: bool = True) -> Outcome:
        """Give a local call's outcome. That of an unfinished call is an error, which says whether it had started."""
        if keep_result and call_id in self.finished:
            return self.finished[call_id]
        return Outcome(INTERRUPTED if call_id in self.started else NOT_RUN, failed=True)

    def answers(self, *, keep_results: bool) -> list[RunItem]:
        """Give an answer for each call and each request for approval, or none if one of them cannot be answered."""
        items: list[RunItem] = []
        for call_id, call in self.local.items():
            outcome = self.outcome(call_id, keep_result=keep_results)
            if outcome.tool is None and field(call, "type") == "computer_call":
                return []  # only a screenshot can answer it
            items.append(ToolCallOutputItem(agent=self.agent, raw_item=_answer(call, outcome), output=outcome.result))
        for key, request in self.approvals.items():
            refusal = {"type": "mcp_approval_response", "approval_request_id": key, "approve": False, "reason": NOT_RUN}
            refusal = ItemHelpers.copy_tool_call_caller(request, refusal)
            items.append(MCPApprovalResponseItem(agent=self.agent, raw_item=refusal))
        return items


def _handoff_names(agent: Agent[Any]) -> set[str]:
    return {to.tool_name if isinstance(to, Handoff) else Handoff.default_tool_name(to) for to in agent.handoffs}


def _call(item: object, kind: str) -> FunctionCall:
    arguments = next((value for name in _ARGUMENTS if (value := field(item, name)) is not None), "")
    if not isinstance(arguments, str):
        arguments = json.dumps(to_jsonable_python(arguments, exclude_none=True, fallback=str))
    name = field(item, "name") or kind.removesuffix("_call")
    return FunctionCall(field(item, "call_id") or field(item, "id") or "", arguments, name)


def _answer(call: Any, outcome: Outcome) -> Any:
    """Make the raw item that answers a call. Of a shell's or a patch's result, hooks are given only the text."""
    result, failed, tool = outcome
    kind = field(call, "type")
    if kind == "function_call":
        if isinstance(tool, FunctionTool) and tool.output_json_schema is not None and not isinstance(result, str):
            result = json.dumps(to_jsonable_python(result, fallback=str))
        return ItemHelpers.tool_call_output_item(call, result)
    answer = {"type": f"{kind}_output", "call_id": field(call, "call_id"), "output": as_text(result)}
    if kind == "shell_call":
        stdout, stderr = ("", result) if failed else (result, "")
        answer["output"] = [{"stdout": stdout, "stderr": stderr, "outcome": {"type": "exit", "exit_code": int(failed)}}]
    elif kind == "apply_patch_call":
        answer["status"] = "failed" if failed else "completed"
    elif kind == "computer_call":
        answer["output"] = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{result}"}
        if checks := field(call, "pending_safety_checks"):  # it has run, so they were accepted
            answer["acknowledged_safety_checks"] = to_jsonable_python(checks)
    return ItemHelpers.copy_tool_call_caller(call, answer)
