"""The seam in httpx and httpx2. It is below `send`, since OpenAI's SDK changes its buffering if that is replaced."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from importlib import import_module
from typing import Any

from .._run._bridge import Loop, inline, running_loop
from .._run._refusal import Refusal
from ._edits import is_signed
from ._exchange import Exchange, SendAgain, sending
from ._response import ResponseReader
from ._watchers import may_be_watched
from .apis import is_known_path


def patch(httpx: Any) -> None:
    send, send_async = httpx.Client._send_single_request, httpx.AsyncClient._send_single_request
    stream = type("Stream", (_Stream, httpx.SyncByteStream), {})
    async_stream = type("AsyncStream", (_AsyncStream, httpx.AsyncByteStream), {})

    @functools.wraps(send)
    def watched(client: Any, request: Any) -> Any:
        try:
            while may_be_watched() and _is_candidate(request):
                if (exchange := _exchange_for(request, request.read(), None)) is None:
                    break
                with contextlib.suppress(SendAgain):
                    return exchanged(client, request, exchange)
        except Refusal as error:
            return _refuse_without_retry(httpx, request, error)
        return send(client, request)

    def exchanged(client: Any, request: Any, exchange: Exchange) -> Any:
        inline(exchange.admit())
        with exchange:
            response = send(client, _edited(request, exchange))
            while exchange.edits.may_be_at_fault(response.status_code):
                if not exchange.edits.back_off(response.status_code, response.read()):
                    break
                response = send(client, _edited(request, exchange))
        response.request = request
        if (reader := exchange.receive(response.status_code)) is None:
            return response
        if response.is_closed:  # a mock's, which has been read already
            response._content = b"".join(reader.relay(iter([response.content])))
        else:
            response.stream = stream(response, reader)
        return response

    @functools.wraps(send_async)
    async def watched_async(client: Any, request: Any) -> Any:
        try:
            while may_be_watched() and _is_candidate(request):
                if (exchange := _exchange_for(request, await request.aread(), running_loop())) is None:
                    break
                with contextlib.suppress(SendAgain):
                    return await exchanged_async(client, request, exchange)
        except Refusal as error:
            return _refuse_without_retry(httpx, request, error)
        return await send_async(client, request)

    async def exchanged_async(client: Any, request: Any, exchange: Exchange) -> Any:
        await exchange.admit()
        with exchange:
            response = await send_async(client, _edited(request, exchange))
            while exchange.edits.may_be_at_fault(response.status_code):
                if not exchange.edits.back_off(response.status_code, await response.aread()):
                    break
                response = await send_async(client, _edited(request, exchange))
        response.request = request
        if (reader := exchange.receive(response.status_code)) is None:
            return response
        if response.is_closed:
            response._content = b"".join([chunk async for chunk in reader.relay_async(response.aiter_bytes())])
        else:
            response.stream = async_stream(response, reader)
        return response

    httpx.Client._send_single_request, httpx.AsyncClient._send_single_request = watched, watched_async


def _is_candidate(request: Any) -> bool:
    """Say whether the request may be a model call. A streamed body may be an upload, so it is seldom read."""
    return request.method == "POST" and (
        hasattr(request, "_content")
        or (is_known_path(request.url.path) and "json" in request.headers.get("content-type", ""))
    )


def _refuse_without_retry(httpx: Any, request: Any, error: Refusal) -> Any:
    """Raise a refusal, or give a response that raises it when the SDK asks for its status.

    The SDKs that Stainless generates, such as Groq's and older ones of OpenAI and Anthropic, retry any error of `send`.
    """
    if "x-stainless-lang" not in request.headers:
        raise error

    def refuse(response: object) -> None:
        raise error

    kind = type("Refused", (httpx.Response,), {"raise_for_status": refuse, "is_success": property(refuse)})
    return kind(400, headers={"x-should-retry": "false"}, json={"error": {"message": str(error)}}, request=request)


def _exchange_for(request: Any, body: bytes, loop: Loop) -> Exchange | None:
    url, path = request.url, request.url.path
    address = f"{url.scheme}://{url.netloc.decode()}{path}"
    return Exchange.of(address, path, body, loop, lambda: not is_signed(request.headers.items()))


def _edited(request: Any, exchange: Exchange) -> Any:
    body = exchange.edits.body()
    if body is None:
        return request
    headers = request.headers.copy()
    headers.pop("Transfer-Encoding", None)
    headers["Content-Length"] = str(len(body))
    return type(request)(request.method, request.url, headers=headers, content=body, extensions=request.extensions)


class _Watched:
    """A mixin for a response's byte stream, whose bytes pass our reader."""

    def __init__(self, response: Any, reader: ResponseReader) -> None:
        self._raw = response.stream
        self._reader: ResponseReader | None = reader
        self._decoder: Callable[..., Any] | None = None
        kind: Callable[..., Any] = type(response)
        if encoding := "content-encoding" in response.headers and response.headers.pop("content-encoding"):
            # The caller gets plain bytes too.
            self._decoder = functools.partial(kind, 200, headers={"content-encoding": encoding})
        if encoding or reader.hides_usage:
            response.headers.pop("content-length", None)

    @property
    def elapsed(self) -> object:
        return getattr(self._raw, "elapsed", None)

    def _let_go(self) -> None:
        """End the call and drop the reader. A response is in a cycle, and would keep its runs until a collection."""
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.abandon()

    __del__ = _let_go


class _Stream(_Watched):
    def __iter__(self) -> Iterator[bytes]:
        chunks: Iterator[bytes] = iter(self._raw)
        if self._reader is None:
            return chunks
        return self._reader.relay(self._decoder(content=chunks).iter_bytes() if self._decoder else chunks)

    def close(self) -> None:
        self._let_go()
        self._raw.close()


class _AsyncStream(_Watched):
    def __init__(self, response: Any, reader: ResponseReader) -> None:
        super().__init__(response, reader)
        raw = self._raw
        reader.connection.close_on_loop(lambda: asyncio.ensure_future(raw.aclose()))

    def __aiter__(self) -> AsyncIterator[bytes]:
        chunks: AsyncIterator[bytes] = aiter(self._raw)
        if self._reader is None:
            return chunks
        return self._reader.relay_async(self._decoder(content=chunks).aiter_bytes() if self._decoder else chunks)

    async def aclose(self) -> None:
        self._let_go()
        await self._raw.aclose()


#: How a call begins in HTTP/1. Other requests share an HTTP/2 connection, with TLS or without.
_ON_ITS_OWN_CONNECTION = (b"POST ", b"CONNECT ")


def patch_sockets(httpcore: Any) -> None:
    """Patch httpcore to tell which socket a request is on, and when it has one. Nothing public tells either."""
    stream = httpcore._backends.sync.SyncStream
    async_stream = import_module(f"{httpcore.__name__}._backends.anyio").AnyIOStream
    write, write_async = stream.write, async_stream.write

    @functools.wraps(write)
    def watched(self: Any, buffer: bytes, *args: Any, **kwargs: Any) -> Any:
        if (exchange := sending.get()) is not None and buffer.startswith(_ON_ITS_OWN_CONNECTION):
            exchange.begin_sending()
            exchange.use_socket(self.get_extra_info("socket"))
        return write(self, buffer, *args, **kwargs)

    @functools.wraps(write_async)
    async def watched_async(self: Any, buffer: bytes, *args: Any, **kwargs: Any) -> Any:
        if (exchange := sending.get()) is not None and buffer.startswith(_ON_ITS_OWN_CONNECTION):
            exchange.begin_sending()
        return await write_async(self, buffer, *args, **kwargs)

    stream.write, async_stream.write = watched, watched_async
    _note_sending(httpcore.ConnectionPool, httpcore.AsyncConnectionPool, is_sent=False)
    _note_sending(httpcore.HTTP11Connection, httpcore.AsyncHTTP11Connection, is_sent=True)
    if hasattr(httpcore.HTTP2Connection, "handle_request"):  # without h2 it is a stub
        _note_sending(httpcore.HTTP2Connection, httpcore.AsyncHTTP2Connection, is_sent=True)


def _note_sending(kind: Any, async_kind: Any, *, is_sent: bool) -> None:
    """Have a pool or a connection tell the call how far it has come."""
    handle, handle_async = kind.handle_request, async_kind.handle_async_request

    def note(request: Any) -> None:
        if (exchange := sending.get()) is not None and request.method == b"POST":
            exchange.note_sending(is_sent)

    @functools.wraps(handle)
    def watched(self: Any, request: Any) -> Any:
        note(request)
        return handle(self, request)

    @functools.wraps(handle_async)
    async def watched_async(self: Any, request: Any) -> Any:
        note(request)
        return await handle_async(self, request)

    kind.handle_request, async_kind.handle_async_request = watched, watched_async
