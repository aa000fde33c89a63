"""The histories that the providers refuse."""

from itertools import pairwise

STRICT_APIS = ("anthropic", "responses", "chat")


class Rules:
    """The Responses API keeps conversations, so its rules depend on what the server has answered."""

    def __init__(self):
        #: The whole conversation, by its own id and by that of each response that was completed.
        self.stored = {}
        #: The id of the item that came after each reasoning item.
        self._followers = {}

    def faults_in(self, request):
        check = {"anthropic": _anthropic_faults, "responses": self._responses_faults, "chat": _chat_faults}
        return list(check[request.api](request.body))

    def remember(self, request, answer, *, is_whole):
        if request.api != "responses":
            return
        ids = [item["id"] for item in answer["output"]]
        self._followers.update({first: second for first, second in pairwise(ids) if first.startswith("rs_")})
        if is_whole:
            self.stored[answer["id"]] = self._items(request.body) + answer["output"]
            if conversation := request.body.get("conversation"):
                self.stored[conversation] = self.stored[answer["id"]]

    def _items(self, request):
        given = request["input"]
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return self.stored.get(request.get("previous_response_id") or request.get("conversation"), []) + given

    def _responses_faults(self, request):
        if (previous := request.get("previous_response_id")) and previous not in self.stored:
            yield f"the previous response {previous} was not found"
        items = self._items(request)
        ids = [item.get("id") for item in items]
        for item, after in zip(items, [*items[1:], {}], strict=False):
            from_model = after.get("role") == "assistant" or after.get("type", "").endswith(("_call", "reasoning"))
            if item.get("type") == "reasoning" and not from_model:
                yield f"the reasoning item {item.get('id')} lacks the item that follows it"
        for reasoning, follower in list(self._followers.items()):
            if follower in ids and reasoning not in ids:
                yield f"the item {follower} lacks its reasoning item"
        yield from _unpaired(
            [item["call_id"] for item in items if item.get("type") == "function_call"],
            [item["call_id"] for item in items if item.get("type") == "function_call_output"],
            no_result="No tool output found for function call {}.",  # OpenAI's words, which a client may act on
        )


def _unpaired(calls, results, no_result="the call {} has no result"):
    yield from (no_result.format(name) for name in calls if name not in results)
    yield from (f"the result {name} has no call" for name in results if name not in calls)
    if len(set(results)) < len(results):
        yield "a call has two results"


def _anthropic_faults(request):
    turns = []  # Messages in a row from one role are one turn.
    for message in request["messages"]:
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not blocks:
            yield "a message is empty"
        if turns and turns[-1][0] == message["role"]:
            turns[-1][1].extend(blocks)
        else:
            turns.append((message["role"], list(blocks)))
    asked = []
    for role, blocks in turns:
        for block in blocks:
            if block["type"] == "text" and not block["text"].strip():
                yield "a text block is empty"
            if block["type"] == "thinking" and not block.get("signature"):
                yield "thinking has no signature"
            if block["type"].endswith("tool_use") and not isinstance(block.get("input"), dict):
                yield "a tool's input is no object"
        if role == "assistant" and blocks and blocks[-1]["type"].endswith("thinking"):
            yield "an assistant message ends in thinking"
        yield from _unpaired(asked, [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"])
        asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
        yield from _unpaired(
            [block["id"] for block in blocks if block["type"] == "server_tool_use"],
            [block["tool_use_id"] for block in blocks if block["type"].endswith("_tool_result")],
        )
    yield from _unpaired(asked, [])


def _chat_faults(request):
    asked, answered = [], []
    for message in request["messages"]:
        if message["role"] == "tool":
            answered.append(message["tool_call_id"])
            continue
        yield from _unpaired(asked, answered)
        asked, answered = [one["id"] for one in message.get("tool_calls") or []], []
        if message["role"] == "assistant" and message.get("content") is None and not asked:
            yield "an assistant message has neither content nor tool calls"
    yield from _unpaired(asked, answered)
