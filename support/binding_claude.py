"""A script for a `WireServer` that binds each thinking block to all before it, as current Claude models do."""

import json

from .metered_server import until_told
from .wire_server import Rejection, Reply, think


def _blocks(content):
    content = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return [{key: value for key, value in block.items() if key != "cache_control"} for block in content]


def _prefix(body, count):
    said = [(message["role"], block) for message in body["messages"][:count] for block in _blocks(message["content"])]
    return json.dumps([_blocks(body.get("system")), body.get("tools"), said], sort_keys=True)


class BindingClaude:
    """Takes `step` for as long as it may call a tool, and at most `steps` times in a row. Then it answers."""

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
