"""The seam in httpx and httpx2. It is below `send`, since OpenAI's SDK changes its buffering if that is replaced."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from .._run._bridge import Loop, inline, running_loop
from ._exchange import Exchange, sending
from ._watchers import may_be_watched
from .apis import may_be_model_call


def patch(httpx: Any) -> None:
    send, send_async = httpx.Client._send_single_request, httpx.AsyncClient._send_single_request
    stream = type("Stream", (_Stream, httpx.SyncByteStream), {})
    async_stream = type("AsyncStream", (_AsyncStream, httpx.AsyncByteStream), {})

    @functools.wraps(send)
    def watched(client: Any, request: Any) -> Any:
        exchange = _exchange_for(request, None) if may_be_watched() else None
        if exchange is None:
            return send(client, request)
        inline(exchange.admit())
        token = sending.set(exchange)
        try:
            with exchange:
                response = send(client, _edited(request, exchange))
                if exchange.may_reject_edit(response.status_code):
                    response.close()
                    response = send(client, request)
        finally:
            sending.reset(token)
        response.request = request
        if not exchange.is_served(response.status_code):
            return response
        if response.is_closed:  # a mock's, which has been read already
            response._content = b"".join(exchange.relay(iter([response.content])))
        else:
            response.stream = stream(response, exchange)
        return response

    @functools.wraps(send_async)
    async def watched_async(client: Any, request: Any) -> Any:
        exchange = _exchange_for(request, running_loop()) if may_be_watched() else None
        if exchange is None:
            return await send_async(client, request)
        await exchange.admit()
        token = sending.set(exchange)
        try:
            with exchange:
                response = await send_async(client, _edited(request, exchange))
                if exchange.may_reject_edit(response.status_code):
                    await response.aclose()
                    response = await send_async(client, request)
        finally:
            sending.reset(token)
        response.request = request
        if not exchange.is_served(response.status_code):
            return response
        if response.is_closed:
            response._content = b"".join([chunk async for chunk in exchange.relay_async(response.aiter_bytes())])
        else:
            response.stream = async_stream(response, exchange)
        return response

    httpx.Client._send_single_request, httpx.AsyncClient._send_single_request = watched, watched_async


def _exchange_for(request: Any, loop: Loop) -> Exchange | None:
    url = request.url
    if not may_be_model_call(request.method, path := url.path):
        return None
    address = f"{url.scheme}://{url.netloc.decode()}{path}"
    return Exchange.of(address, path, getattr(request, "_content", None), loop)  # an upload has none


def _edited(request: Any, exchange: Exchange) -> Any:
    body = exchange.edited_body(request.headers)
    if body is None:
        return request
    headers = request.headers.copy()
    headers["Content-Length"] = str(len(body))
    return type(request)(request.method, request.url, headers=headers, content=body, extensions=request.extensions)


class _Watched:
    def __init__(self, response: Any, exchange: Exchange) -> None:
        self._raw, self._exchange = response.stream, exchange
        self._decoder: Callable[..., Any] | None = None
        kind: Callable[..., Any] = type(response)
        if encoding := response.headers.pop("content-encoding", None):  # the caller gets plain bytes too
            self._decoder = functools.partial(kind, 200, headers={"content-encoding": encoding})
        if encoding or exchange.is_edited:
            response.headers.pop("content-length", None)

    @property
    def elapsed(self) -> object:
        return getattr(self._raw, "elapsed", None)

    def __del__(self) -> None:
        self._exchange.abandon()


class _Stream(_Watched):
    def __iter__(self) -> Iterator[bytes]:
        chunks = iter(self._raw)
        return self._exchange.relay(self._decoder(content=chunks).iter_bytes() if self._decoder else chunks)

    def close(self) -> None:
        self._exchange.abandon()
        self._raw.close()


class _AsyncStream(_Watched):
    def __init__(self, response: Any, exchange: Exchange) -> None:
        super().__init__(response, exchange)
        raw = self._raw
        exchange.hang_up_on_loop(lambda: asyncio.ensure_future(raw.aclose()))

    def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._raw)
        return self._exchange.relay_async(self._decoder(content=chunks).aiter_bytes() if self._decoder else chunks)

    async def aclose(self) -> None:
        self._exchange.abandon()
        await self._raw.aclose()


def patch_sockets(httpcore: Any) -> None:
    """Nothing public tells which socket a request is on before its response begins."""
    stream = httpcore._backends.sync.SyncStream
    write = stream.write

    @functools.wraps(write)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (exchange := sending.get()) is not None:
            tls = self.get_extra_info("ssl_object")
            if tls is None or tls.selected_alpn_protocol() != "h2":  # other requests share such a connection
                exchange.is_on(self.get_extra_info("socket"))
        return write(self, *args, **kwargs)

    stream.write = watched
