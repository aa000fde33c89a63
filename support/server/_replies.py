"""What a script can have the server answer."""

from dataclasses import dataclass


def think(thought="Let me think."):
    return {"kind": "think", "text": thought}


def text(words):
    return {"kind": "text", "text": words}


def call(name, **arguments):
    return {"kind": "call", "name": name, "input": arguments}


def search(query="news"):
    """A web search that the provider runs, with its result. Chat completions leaves out this and `think`."""
    return {"kind": "search", "input": {"query": query}}


class Pieces(str):
    """A text that is streamed in these pieces."""

    def __new__(cls, pieces):
        whole = super().__new__(cls, "".join(pieces))
        whole.pieces = list(pieces)
        return whole


class Reply:
    """Blocks, where a string is text. Each text, thought and input is streamed in two halves.

    With `hang_after`, a stream hangs after that many events, and a plain request at once, until the client leaves.
    `usage` is (input, output), sent as it is, or None for none. `model` defaults to the one that was asked for.
    """

    def __init__(self, *blocks, hang_after=None, usage=(60, 40), model=None, is_at_limit=False):
        self.blocks = [text(block) if isinstance(block, str) else block for block in blocks]
        self.hang_after, self.usage, self.model, self.is_at_limit = hang_after, usage, model, is_at_limit


@dataclass
class Raw:
    """The answer of another API: one JSON body, or the `chunks` of a stream. One that `hangs` never ends."""

    body: object = None
    chunks: tuple = ()
    hangs: bool = False


class Rejection(int):
    """A status, with the provider's message."""

    def __new__(cls, message, status=400):
        rejection = super().__new__(cls, status)
        rejection.message = message
        return rejection
