"""The seam in urllib3, which is under `requests` and botocore."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Generator, Iterator, Mapping
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from .._context import Variable, new_variable
from .._run._bridge import inline
from ._edits import is_signed
from ._exchange import Exchange, SendAgain, sending
from ._response import ResponseReader
from ._watchers import may_be_watched
from .apis import is_known_path

#: Set by a library that can sign the request that it is sending anew. It gives the headers for another body.
signer: Variable[Callable[[bytes], Mapping[str, Any]] | None] = new_variable("stopwhen_signer", default=None)
_CHUNK = 2**16


def patch(pools: Any) -> None:
    send = pools.HTTPConnectionPool.urlopen
    relayed = type("HTTPResponse", (_Relayed, import_module("urllib3.response").HTTPResponse), {})

    @functools.wraps(send)
    def watched(
        pool: Any, method: str, url: str, body: Any = None, headers: Any = None, *args: Any, **options: Any
    ) -> Any:
        def send_it(content: Any, its_headers: Any, **changes: Any) -> Any:
            return send(pool, method, url, content, its_headers, *args, **{**options, **changes})

        given = pool.headers if headers is None else headers
        while may_be_watched() and method.upper() == "POST" and (exchange := _exchange_for(pool, url, body, given)):
            with contextlib.suppress(SendAgain):
                return exchanged(exchange, send_it, body, given, options)
        return send_it(body, headers)

    def exchanged(exchange: Exchange, send_it: Any, body: Any, headers: Any, options: Mapping[str, Any]) -> Any:
        def attempt() -> Any:
            edited = exchange.edits.body()
            request = (body, headers) if edited is None else (edited, _headers_for(edited, headers))
            return send_it(*request, preload_content=False, release_conn=False)

        def passed_on(response: Any, chunks: Generator[bytes], reader: ResponseReader | None = None) -> Any:
            return relayed(response, chunks, reader, preload_content=options.get("preload_content", True))

        inline(exchange.admit())
        exchange.note_sending(False)
        with exchange:
            response, error = attempt(), None
            while exchange.edits.may_be_at_fault(response.status):
                if not exchange.edits.back_off(response.status, error := response.read(decode_content=True)):
                    break
                response, error = attempt(), None
        if (reader := exchange.receive(response.status)) is not None:
            return passed_on(response, reader.relay(_chunks_of(response)), reader)
        return passed_on(response, _chunks_of(response) if error is None else (part for part in [error]))

    pools.HTTPConnectionPool.urlopen = watched
    _watch_sockets(pools.HTTPConnection)


def _watch_sockets(connection: Any) -> None:
    """Patch a connection to tell which socket a request is on, and when it has one. Nothing public tells either."""

    def send(self: Any, data: Any) -> Any:
        if (exchange := sending.get()) is not None:
            if self.sock is None:
                self.connect()
            exchange.begin_sending()
            exchange.use_socket(self.sock)
        return super(connection, self).send(data)

    connection.send = send


def _exchange_for(pool: Any, url: str, body: Any, headers: Mapping[str, Any]) -> Exchange | None:
    parts = urlsplit(url)  # a proxy is given the whole address
    if is_known_path(parts.path) and _can_rewind(body):  # a file, as `invoke_model` takes
        file, start = body, body.tell()
        body = file.read()
        file.seek(start)
    port = "" if pool.port in (None, 80, 443) else f":{pool.port}"
    origin = f"{parts.scheme}://{parts.netloc}" if parts.netloc else f"{pool.scheme}://{pool.host}{port}"
    can_sign = signer.get() is not None
    return Exchange.of(origin + parts.path, parts.path, body, None, lambda: can_sign or not is_signed(headers.items()))


def _can_rewind(body: Any) -> bool:
    """Say whether a body can be read and then still be sent. A pipe or another response has a `seek` that raises."""
    return bool(body.seekable()) if hasattr(body, "seekable") else hasattr(body, "seek")


def _headers_for(body: bytes, headers: Mapping[str, Any]) -> Mapping[str, Any]:
    if (sign := signer.get()) is not None:
        return sign(body)
    kept = {
        name: value for name, value in headers.items() if name.lower() not in ("content-length", "transfer-encoding")
    }
    return {**kept, "Content-Length": str(len(body))}


def _chunks_of(response: Any) -> Generator[bytes]:
    """Yield a response's bytes, decoded, as they come. `stream` waits for a full buffer unless the body is chunked."""
    if response.chunked or not hasattr(response, "read1"):
        yield from response.stream(_CHUNK, decode_content=True)
    else:
        yield from iter(lambda: response.read1(_CHUNK, decode_content=True), b"")


class _Body(io.RawIOBase):
    """A file of the bytes that `chunks` gives."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


class _Relayed:
    """A mixin for urllib3's response class, whose body is that of another response as it passes our reader."""

    def __init__(self, inner: Any, chunks: Iterator[bytes], reader: ResponseReader | None, **options: Any) -> None:
        self._inner, self._reader = inner, reader
        self._file = io.BufferedReader(_Body(_closing_at_error(chunks, inner)), _CHUNK)
        headers = inner.headers.copy()
        if headers.pop("content-encoding", None) or (reader is not None and reader.hides_usage):
            headers.discard("content-length")  # the caller gets plain bytes
        about = {name: getattr(inner, name) for name in ("status", "version", "reason", "retries")}
        original = inner._original_response  # which has the cookies
        super().__init__(
            self._file, headers, original_response=original, request_url=inner.geturl(), **about, **options
        )  # type: ignore[call-arg]

    def stream(self, amt: int | None = _CHUNK, decode_content: bool | None = None) -> Iterator[bytes]:
        while not self._file.closed and (chunk := self._file.read1(amt or _CHUNK)):
            yield chunk

    read_chunked = stream

    def release_conn(self) -> None:
        self._inner.release_conn()

    def close(self) -> None:
        if self._reader is not None:
            self._reader.abandon()
        self._inner.close()
        self._file.close()


def _closing_at_error(chunks: Iterator[bytes], response: Any) -> Iterator[bytes]:
    """Pass the chunks on, and give the connection back to its pool at an error, which a cut call's caller would not."""
    try:
        yield from chunks
    except Exception:
        response.close()
        response.release_conn()
        raise
