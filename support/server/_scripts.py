"""Steps that answer as a model would."""

import json

from ._meter import setting
from ._replies import Rejection, Reply, think


def until_told(step, answer="The answer"):
    """A model that takes `step` as long as it may call the tool `work` or `search`, and then gives `answer`."""

    def reply(request):
        body = request.body
        calling = setting(body, "functionCallingConfig", "function_calling_config") or {}
        is_forbidden = body.get("tool_choice") in ("none", {"type": "none"}) or calling.get("mode") == "NONE"
        offered = json.dumps(calling.get("allowedFunctionNames") or setting(body, "tools"))
        return step if not is_forbidden and ('"work"' in offered or '"search"' in offered) else answer

    return reply


def _blocks(content):
    content = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return [{key: value for key, value in block.items() if key != "cache_control"} for block in content]


def _prefix(body, count):
    said = [(message["role"], block) for message in body["messages"][:count] for block in _blocks(message["content"])]
    return json.dumps([_blocks(body.get("system")), body.get("tools"), said], sort_keys=True)


class BindingClaude:
    """Binds each thinking block to all before it, as current Claude models do.

    It takes `step` for as long as it may call a tool, and at most `steps` times in a row. Then it answers.
    """

    def __init__(self, step, steps=99, answer="The answer"):
        self._reply, self._steps, self._answer = until_told(step, answer), steps, answer
        self._prefixes, self._taken = {}, 0

    def __call__(self, request):
        messages = request.body["messages"]
        for index, message in enumerate(messages):
            signatures = [block["signature"] for block in _blocks(message["content"]) if block["type"] == "thinking"]
            if any(self._prefixes[signature] != _prefix(request.body, index) for signature in signatures):
                return Rejection(f"messages.{index}.content.0: The block is bound to a different conversation.")
        self._prefixes[f"signed_{request.number}_0"] = _prefix(request.body, len(messages))
        block = self._reply(request) if self._taken < self._steps else self._answer
        self._taken = 0 if block == self._answer else self._taken + 1
        return Reply(think("Let me see."), block)
