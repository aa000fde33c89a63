"""OpenAI's API reports a stream's usage only on request, and some servers that speak it refuse the request."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any
from weakref import WeakValueDictionary

from . import _internals

_Stream = AsyncGenerator[Any, None]

#: By client and model, since one gateway may lead to several servers.
_refused: WeakValueDictionary[tuple[int, str | None], object] = WeakValueDictionary()


def open_stream(client: object, create_stream: Callable[..., _Stream], args: Any, options: dict[str, Any]) -> _Stream:
    """Only the client that sends the request is asked, so the key of a cache around it stays the same."""
    key = id(client), _internals.model_name(client, options)
    if key in _refused or not _internals.omits_stream_usage(client, options):
        return create_stream(*args, **options)

    async def asking() -> _Stream:
        extra = {**(options.get("extra_create_args") or {}), "stream_options": {"include_usage": True}}
        began = False
        try:
            async with aclosing(create_stream(*args, **{**options, "extra_create_args": extra})) as items:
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
