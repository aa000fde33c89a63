"""OpenAI's API reports a stream's usage only on request, and some servers that speak it refuse the request."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any
from weakref import WeakValueDictionary

from autogen_core import CancellationToken

from ..._ledger._usage import cleaned
from . import _internals

_Stream = AsyncGenerator[Any, None]

#: By client and model, since one gateway may lead to several servers.
_refused: WeakValueDictionary[tuple[int, str | None], object] = WeakValueDictionary()


class _CleaningToken(CancellationToken):
    """AutoGen's client fails on a null token count, and loses the reply. It links each chunk here before reading it."""

    def __init__(self, token: CancellationToken | None) -> None:
        super().__init__()
        self._token = token or CancellationToken()
        self._token.add_callback(self.cancel)

    def link_future(self, future: asyncio.Future[Any]) -> asyncio.Future[Any]:
        future.add_done_callback(_clean_usage)
        return self._token.link_future(future)


def _clean_usage(read: asyncio.Future[Any]) -> None:
    if not read.cancelled() and read.exception() is None:
        chunk = getattr(read.result(), "chunk", read.result())  # structured output comes in events
        if (usage := getattr(chunk, "usage", None)) is not None:
            whole = cleaned(usage)
            usage.prompt_tokens, usage.completion_tokens = whole.prompt_tokens, whole.completion_tokens


def open_stream(client: object, create_stream: Callable[..., _Stream], args: Any, options: dict[str, Any]) -> _Stream:
    """Only the client that sends the request is asked, so the key of a cache around it stays the same."""
    key = id(client), _internals.model_name(client, options)
    if key in _refused or not _internals.omits_stream_usage(client, options):
        return create_stream(*args, **options)

    async def asking() -> _Stream:
        extra = {**(options.get("extra_create_args") or {}), "stream_options": {"include_usage": True}}
        changes = {"extra_create_args": extra, "cancellation_token": _CleaningToken(options.get("cancellation_token"))}
        began = False
        try:
            async with aclosing(create_stream(*args, **{**options, **changes})) as items:
                async for item in items:
                    began = True
                    yield item
            return
        except Exception as error:
            if began or getattr(error, "status_code", None) not in (400, 422):
                raise
        async with aclosing(create_stream(*args, **options)) as items:
            async for item in items:
                _refused[key] = client  # only an answer shows what the cause was
                yield item

    return asking()
