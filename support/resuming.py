"""A tool loop under `stop_when`, in one block or in several that resume each other. Policies and steps go by name."""

import contextlib
import json

import stopwhen as sw
from support.server import Reply, Request, call, rendered


class Replies(sw.TerminationCondition):
    def __init__(self):
        self.count = 0

    def check(self, messages):
        self.count += sum(message.models_usage is not None for message in messages)
        return "four replies" if self.count >= 4 else None

    def reset(self):
        self.count = 0

    def save_state(self):
        return {"count": self.count}

    def load_state(self, state):
        self.count = state["count"]


POLICIES = {
    "messages": lambda: sw.MaxMessageTermination(4),
    "tokens": lambda: sw.TokenUsageTermination(max_prompt_token=170),
    "cost": lambda: sw.CostTermination(0.5, prices={"m": (1000, 1000)}),
    "tools": lambda: sw.MaxToolCallTermination(3, hard=False),
    "errors": lambda: sw.ToolErrorTermination(2, error_pattern="^Error"),
    "function": lambda: sw.FunctionCallTermination("broken"),
    "loop": sw.LoopTermination,
    "keyword": lambda: sw.KeywordTermination("APPROVE"),
    "mention": lambda: sw.TextMentionTermination("again"),
    "timeout": lambda: sw.TimeoutTermination(3600),
    "button": sw.ExternalTermination,
    "custom": Replies,
}
#: These cannot be joined in every way, so they are whole policies.
WITH_ACTIONS = {
    "wrap_up": lambda: sw.MaxMessageTermination(4).wrap_up(),
    "nudge": lambda: sw.MaxMessageTermination(1).nudge("Hurry.") | sw.MaxMessageTermination(5),
    "notify": lambda: sw.MaxMessageTermination(3).notify(repr, repeat=True) | sw.MaxMessageTermination(5),
    "hard": lambda: sw.TokenUsageTermination(9000, hard=True) | sw.IdleTermination(3600) | POLICIES["messages"](),
}
STEPS = {
    "talk": "I will look at the quarterly report again.",
    "verdict": "APPROVE",
    "search": call("search", query="rain"),
    "fail": call("broken"),
    "both": Reply(call("search", query="sun"), call("broken")),
}


def build(policy):
    if isinstance(policy, str):
        return (POLICIES | WITH_ACTIONS)[policy]()
    how, (first, *others) = policy[0], map(build, policy[1:])
    return {
        "|": lambda: first | others[0],
        "&": lambda: first & others[0],
        "then": lambda: first.then(*others),
        "quorum": lambda: sw.QuorumTermination(2, [first, *others, POLICIES["tokens"]()]),
        "times": lambda: first.times(2),
        "only_from": lambda: first.only_from("assistant"),
    }[how]()


def in_pieces(policy, script, breaks, *, saved=None, inside=False):
    """(calls made, whether one was refused, the last state). A new block starts before each call in `breaks`.

    The state is saved `inside` the block or after it. With `saved`, the calls that it has counted are skipped.
    """
    import httpx

    def body(number):
        reply = STEPS[script[number]]
        request = Request("chat", "", {}, b"", {"model": "m"}, number)
        return rendered(request, reply if isinstance(reply, Reply) else Reply(reply))[0]

    def history(number):
        messages = [{"role": "user", "content": "Go."}]
        for said in (body(earlier)["choices"][0]["message"] for earlier in range(number)):
            messages.append(said)
            for asked in said.get("tool_calls", ()):
                result = "Error: down" if asked["function"]["name"] == "broken" else "found"
                messages.append({"role": "tool", "tool_call_id": asked["id"], "content": result})
        return messages

    number, refused = saved["usage"]["calls"] if saved else 0, False
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200, json=body(number))))
    for end in sorted({*breaks, len(script)}):
        with contextlib.suppress(sw.Interrupted), sw.stop_when(build(policy), resume=saved) as handle:
            refused = True
            while number < end:
                client.post("http://127.0.0.1/chat/completions", json={"model": "m", "messages": history(number)})
                number += 1
            refused, during = False, handle.save_state()
        saved = json.loads(json.dumps(during if inside and not refused else handle.save_state()))
        if refused:
            break
    return number, refused, saved
