"""Bills by what is sent, and keeps to output limits as the providers do."""

import json
import math

from ._replies import Pieces, Rejection, Reply

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens")
_SIZE = 4


def essay(tokens):
    """A text that never repeats itself, streamed 25 tokens at a time."""
    text = " ".join(f"w{number * 7919 % 10007:x}" for number in range(tokens))[: tokens * _SIZE]
    return _in_pieces(text)


def _in_pieces(text):
    return Pieces([text[start : start + 100] for start in range(0, len(text), 100)])


def setting(body, *names):
    """The first of them, in the request or one of its configs."""
    for name, value in body.items():
        found = value if name in names else setting(value, *names) if isinstance(value, dict) else None
        if found is not None:
            return found
    return None


def limit_of(request):
    return setting(request.body, *_LIMITS)


class Meter:
    """A token is `size` characters of the request's JSON, or four of the reply. `maximum` is the most output."""

    def __init__(self, size, maximum):
        self.size, self.maximum = size, maximum

    def rejection_of(self, request):
        limit, budget = limit_of(request), setting(request.body, "budget_tokens")
        if limit is not None and limit > self.maximum:
            return Rejection(f"max_tokens is too large: {limit}. This model supports at most {self.maximum} tokens.")
        if limit is not None and limit < (16 if request.api == "responses" else 1):
            return Rejection("The output limit is below the least that is allowed.")
        if budget is not None and not 1024 <= budget < limit:
            return Rejection("budget_tokens must be at least 1024, and below max_tokens.")
        return None

    def billed(self, request, reply):
        """The reply as far as the request's limit lets it go, with its usage."""
        limit = limit_of(request)
        room, blocks, is_at_limit = (limit or self.maximum) * _SIZE, [], False
        for block in reply.blocks:
            whole = block["text"] if "text" in block else json.dumps(block["input"])
            if is_at_limit := len(whole) > room:
                part = _in_pieces(whole[:room])
                blocks += [{**block, "text": part} if "text" in block else {**block, "input": {}, "arguments": part}]
                room = 0
                break
            blocks.append(block)
            room -= len(whole)
        output = math.ceil(((limit or self.maximum) * _SIZE - room) / _SIZE) * (request.body.get("n") or 1)
        usage = math.ceil(len(json.dumps(request.body, ensure_ascii=False)) / self.size), output
        return Reply(*blocks, usage=usage, model=reply.model, hang_after=reply.hang_after, is_at_limit=is_at_limit)
