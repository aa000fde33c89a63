"""A framework on its real client for a `Server`.

The agent has the tool `work`. At its `place`, code asks the server twice about `ASIDE`.
"""

import asyncio
import contextlib
import functools

from support.sdks import SDKS

ASIDE = "A question on the side"


class OnServer:
    """A framework's class gives `build()`, and `run(task)`, whose `Outcome` is of the whole conversation.

    `kept()` gives the texts that are left after an error, and `forget()` starts a new conversation.
    `cut_texts()` gives the replies in the history that are marked as cut, and `seen()` the text streamed so far.
    """

    question = ASIDE

    def __init__(self, api, mode, server, policy, ending, *, place=None, model=None, retries=0, caches=False):
        self.api, self.mode, self.server, self.policy, self.place = api, mode, server, policy, place
        self.model, self._ending, self._retries = model or SDKS[api].model, ending, retries
        self._caches, self.is_curious, self._worked = caches, True, []
        self.streams, self.blocks = mode.endswith("stream"), mode.startswith("sync")
        self._loop = ending.enter_context(contextlib.closing(asyncio.new_event_loop())) if self.blocks else None

    def _connect(self, mode):
        options = {} if self.api in ("gemini", "bedrock") else {"max_retries": self._retries}
        sdk = SDKS[self.api](self.server, mode if self.api != "bedrock" else "sync", **options)
        self.at_end(sdk.close)
        return sdk.client

    def at_end(self, close):
        """On the loop that the client was used on."""

        async def on_its_loop():
            await self.in_thread(lambda: self._loop.run_until_complete(close()))

        self._ending.push_async_callback(on_its_loop if self.blocks else close)

    async def in_thread(self, function):
        def work():
            asyncio.set_event_loop(self._loop)
            try:
                return function()
            finally:
                asyncio.set_event_loop(None)

        return await asyncio.to_thread(work)

    @functools.cached_property
    def sdk(self):
        return self._connect("async")

    @functools.cached_property
    def sync_sdk(self):
        return self._connect("sync")

    def ask_sync(self, place):
        for _ in range(2 * (place == self.place and self.is_curious)):
            self.sync_sdk.chat.completions.create(
                model=self.model, messages=[{"role": "user", "content": self.question}]
            )

    async def ask(self, place):
        for _ in range(2 * (place == self.place and self.is_curious)):
            await self.sdk.chat.completions.create(
                model=self.model, messages=[{"role": "user", "content": self.question}]
            )

    async def ask_in_tool(self):
        await self.ask("tool")

    @property
    def tool_runs(self):
        return len(self._worked)

    def tool(self):
        def plain() -> str:
            """Does the work."""
            self._worked.append(1)
            self.ask_sync(self.place if self.place in ("tool", "def tool") else "")
            return "worked"

        async def work() -> str:
            """Does the work."""
            self._worked.append(1)
            await self.ask_in_tool()
            return "worked"

        plain.__name__ = "work"
        return plain if self.place == "def tool" or self.blocks else work
