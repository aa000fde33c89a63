"""The seam in aiohttp, which Google's asynchronous client prefers."""

from __future__ import annotations

import contextlib
import functools
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from .._run._bridge import running_loop
from ._edits import is_signed
from ._exchange import Exchange, SendAgain, sending
from ._response import ResponseReader
from ._watchers import may_be_watched

#: Our reader pulls its data, so it has no flow to control.
_NO_PROTOCOL = SimpleNamespace(
    connected=True, _reading_paused=False, pause_reading=lambda: None, resume_reading=lambda **_: None
)


def patch(aiohttp: Any) -> None:
    send, write = aiohttp.ClientSession._request, aiohttp.ClientRequest.send

    class Content(aiohttp.StreamReader):  # type: ignore[misc]
        """Stands in for a response's `content`. Each of its ways to read waits in `_wait`."""

        def __init__(self, response: Any, reader: ResponseReader) -> None:
            self._inner, self._reader = response.content, reader
            super().__init__(_NO_PROTOCOL, self._inner.get_read_buffer_limits()[0])
            self._chunks = reader.relay_async(aiter(self._inner.iter_any()))
            self._close = response.connection.close if response.connection else lambda: None
            reader.connection.close_on_loop(self._close)

        async def _wait(self, name: str) -> None:
            try:
                chunk = await anext(self._chunks, None)
            except BaseException as error:
                self._close()
                self.set_exception(error if isinstance(error, Exception) else aiohttp.ClientConnectionError("Closed"))
                raise
            self.feed_eof() if chunk is None else self.feed_data(chunk)

        def set_exception(self, error: BaseException, *cause: Any) -> None:
            """End the call, as the response asks when it is closed."""
            self._reader.abandon()
            self._inner.set_exception(error, *cause)
            super().set_exception(error, *cause)

        def __del__(self) -> None:
            self._reader.abandon()

    @functools.wraps(send)
    async def watched(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        while may_be_watched() and (exchange := _exchange_for(session, method, str(str_or_url), options)):
            with contextlib.suppress(SendAgain):
                return await exchanged(session, method, str_or_url, options, exchange)
        if (outer := sending.get()) is not None:  # httpx is sending through aiohttp
            outer.note_sending(False)
        return await send(session, method, str_or_url, **options)

    async def exchanged(session: Any, method: str, str_or_url: Any, options: dict[str, Any], exchange: Exchange) -> Any:
        await exchange.admit()
        exchange.note_sending(False)
        edits = exchange.edits
        with exchange:
            while True:
                try:
                    response = await send(session, method, str_or_url, **_edited(options, exchange))
                except aiohttp.ClientResponseError as error:  # with `raise_for_status`, which drops the body
                    if edits.may_be_at_fault(error.status) and edits.back_off(error.status, b""):
                        continue
                    raise
                status = response.status
                if not (edits.may_be_at_fault(status) and edits.back_off(status, await response.read())):
                    break
        if reader := exchange.receive(status):
            response.content = Content(response, reader)
        return response

    @functools.wraps(write)
    async def watched_write(request: Any, *args: Any, **kwargs: Any) -> Any:
        if (exchange := sending.get()) is not None:
            exchange.begin_sending()
        return await write(request, *args, **kwargs)

    aiohttp.ClientSession._request, aiohttp.ClientRequest.send = watched, watched_write


def _exchange_for(session: Any, method: str, url: str, options: dict[str, Any]) -> Exchange | None:
    parts = urlsplit(url)
    if method.upper() != "POST":
        return None
    body = options.get("data")
    if isinstance(options.get("json"), dict):
        with contextlib.suppress(Exception):  # aiohttp will say what is wrong with it
            body = session.json_serialize(options["json"])
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    headers = [*session.headers.items(), *dict(options.get("headers") or ()).items()]
    return Exchange.of(address, f"/{parts.path.lstrip('/')}", body, running_loop(), lambda: not is_signed(headers))


def _edited(options: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
    given, body = dict(options.get("headers") or ()), exchange.edits.body()
    if body is None:
        return options
    headers = {name: value for name, value in given.items() if name.lower() != "content-length"}
    if options.get("json") is not None:
        return {**options, "headers": {"Content-Type": "application/json", **headers}, "json": None, "data": body}
    return {**options, "headers": headers, "data": body.decode() if isinstance(options["data"], str) else body}
