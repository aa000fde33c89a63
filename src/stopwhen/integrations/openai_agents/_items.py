"""The OpenAI Agents SDK's items in our vocabulary, and the items of a turn that was cut."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    ItemHelpers,
    MCPApprovalResponseItem,
    ModelResponse,
    MultiProvider,
    OpenAIProvider,
    RunItem,
    RunState,
    Tool,
    ToolCallOutputItem,
    Usage,
)
from agents.models import get_default_model
from pydantic_core import to_jsonable_python

from ..._compat import FunctionCall, RequestUsage
from ..._ledger._listed import searches
from ..._ledger._usage import detailed
from ..._run._responses import INTERRUPTED, NOT_RUN, with_attachments

#: Calls that this process answers. The provider has already run any other.
_LOCAL = {"function_call", "custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call", "computer_call"}
_ARGUMENTS = ("arguments", "input", "action", "actions", "operation", "queries", "code")


def field(item: object, name: str) -> Any:
    """Items and configs come as objects or as dicts."""
    return item.get(name) if isinstance(item, dict) else getattr(item, name, None)


def as_text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(field(part, "type") for part in content):
        texts = [field(part, "text") or field(part, "refusal") for part in content]
        if any(texts):
            return "".join(str(text) for text in texts if text)
    return str(content)


def result_text(result: object) -> str:
    parts = result if isinstance(result, list | tuple) else [result]
    attached = [part for part in parts if field(part, "type") in ("image", "file", "input_image", "input_file")]
    if not attached:
        return as_text(result)
    return with_attachments("".join(field(part, "text") or "" for part in parts), attached)


def task_of(input: object) -> str | None:
    """Give the user's latest message, if it ends the input. What comes before it is history."""
    if isinstance(input, RunState):
        return task_of(input.pending_input) if input.pending_input else None
    if isinstance(input, str):
        return input
    if not isinstance(input, Sequence):
        raise TypeError(f"input must be a string, a list of items or a RunState, got {input!r:.100}. Pass the text.")
    last = next((item for item in reversed(input) if field(item, "role") not in ("system", "developer")), None)
    return _message_text(last) if field(last, "role") == "user" else ""


def _message_text(message: object) -> str:
    content = field(message, "content") or ""
    if isinstance(content, str):
        return content
    return "".join(field(part, "text") or field(part, "refusal") or "" for part in content)


def model_name(agent: Agent[Any], run_config: object) -> str | None:
    """Give the name that the request was made with, since a response does not name its model."""
    model = field(run_config, "model") or agent.model
    if model is None:
        provider = field(run_config, "model_provider")
        return get_default_model() if isinstance(provider, MultiProvider | OpenAIProvider | None) else None
    name = model if isinstance(model, str) else getattr(model, "model", None)
    return name if isinstance(name, str) else None


def usage_of(usage: Usage, response: ModelResponse | None = None) -> RequestUsage:
    details = usage.input_tokens_details
    units = {"cache_read_tokens": details.cached_tokens, "cache_write_tokens": field(details, "cache_write_tokens")}
    calls = ((field(item, "type"), field(item, "action")) for item in (response.output if response else ()))
    units |= searches((kind.removesuffix("_call"), field(action, "type")) for kind, action in calls)
    raw = response and response.raw_usage  # with `preserve_raw_usage`
    api = ("chat" if "prompt_tokens" in raw else "responses") if raw else None
    return detailed(usage.input_tokens, usage.output_tokens, usage.total_tokens, units=units, raw=raw, api=api)


def _handoff_names(agent: Agent[Any]) -> set[str]:
    return {to.tool_name if isinstance(to, Handoff) else Handoff.default_tool_name(to) for to in agent.handoffs}


def _call(item: object, kind: str) -> FunctionCall:
    arguments = next((value for name in _ARGUMENTS if (value := field(item, name)) is not None), "")
    if not isinstance(arguments, str):
        arguments = json.dumps(to_jsonable_python(arguments, exclude_none=True, fallback=str))
    name = field(item, "name") or kind.removesuffix("_call")
    return FunctionCall(field(item, "call_id") or field(item, "id") or "", arguments, name)


class ResponseTurn:
    """One model response, and what its tools have given so far."""

    def __init__(self, agent: Agent[Any], response: ModelResponse) -> None:
        self.agent, self.response = agent, response
        self.calls: list[FunctionCall] = []
        #: The items of the calls that this process answers, by call id.
        self.local: dict[str, Any] = {}
        #: The provider's requests to approve a call of its own, by id.
        self.approvals: dict[str, Any] = {}
        #: (call id, result, whether it failed) for each call that the provider ran.
        self.hosted: list[tuple[str, str, bool]] = []
        self.started: set[str] = set()
        #: (tool, result, whether it failed) by call id.
        self.finished: dict[str, tuple[Tool | None, object, bool]] = {}
        texts, thoughts = [], []
        for item in response.output:
            kind = field(item, "type")
            if kind == "message":
                texts.append(_message_text(item))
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
        self.hosted.append((call_id, as_text(result), bool(error) or status == "failed"))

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

    def outcome(self, call_id: str, *, keep_result: bool = True) -> tuple[Tool | None, object, bool]:
        """(tool, result, whether it failed) for a call of a turn that was cut."""
        if keep_result and call_id in self.finished:
            return self.finished[call_id]
        return None, INTERRUPTED if call_id in self.started else NOT_RUN, True

    def answer(self, call_id: str, tool: Tool | None, result: object, failed: bool) -> RunItem:
        answer = _answer(self.local[call_id], tool, result, failed)
        return ToolCallOutputItem(agent=self.agent, raw_item=answer, output=result)

    def answers(self, *, keep_results: bool) -> list[RunItem]:
        """Give an answer for each call and each request for approval, or none if one of them cannot be answered."""
        items: list[RunItem] = []
        for call_id, call in self.local.items():
            tool, result, failed = self.outcome(call_id, keep_result=keep_results)
            if tool is None and field(call, "type") == "computer_call":
                return []  # only a screenshot can answer it
            items.append(self.answer(call_id, tool, result, failed))
        for key, request in self.approvals.items():
            refusal = {"type": "mcp_approval_response", "approval_request_id": key, "approve": False, "reason": NOT_RUN}
            refusal = ItemHelpers.copy_tool_call_caller(request, refusal)
            items.append(MCPApprovalResponseItem(agent=self.agent, raw_item=refusal))
        return items


def _answer(call: Any, tool: Tool | None, result: object, failed: bool) -> Any:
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
