"""The seam in botocore. It is below the signing and the retries, so it sees each attempt."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterator
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from .._run._bridge import inline
from ._exchange import Exchange, SendAgain, sending
from ._response import ResponseReader
from ._watchers import may_be_watched
from .apis import may_be_model_call


def patch(httpsession: Any) -> None:
    connection = import_module("botocore.awsrequest").AWSConnection
    send, write = httpsession.URLLib3Session.send, connection.send

    @functools.wraps(send)
    def watched(session: Any, request: Any) -> Any:
        while may_be_watched() and (exchange := _exchange_for(request)):
            with contextlib.suppress(SendAgain):
                return exchanged(session, request, exchange)
        return send(session, request)

    def exchanged(session: Any, request: Any, exchange: Exchange) -> Any:
        inline(exchange.admit())
        with exchange:
            response = send(session, _edited(request, exchange))
            while exchange.edits.may_be_at_fault(response.status_code) and exchange.edits.back_off(response.content):
                response = send(session, _edited(request, exchange))
        if (reader := exchange.receive(response.status_code)) is None:
            return response
        if request.url.endswith("-stream"):
            response.raw = _Events(response.raw, reader)
        elif request.stream_output:  # `invoke_model` leaves its body for the caller to read
            content = b"".join(reader.relay(response.raw.stream()))
            response.raw = import_module("urllib3").HTTPResponse(io.BytesIO(content), preload_content=False)
        else:
            b"".join(reader.relay(iter([response.content])))
        return response

    @functools.wraps(write)
    def watched_write(self: Any, data: Any) -> Any:
        if (exchange := sending.get()) is not None:
            if self.sock is None:
                self.connect()
            exchange.is_on(self.sock)
        return write(self, data)

    httpsession.URLLib3Session.send, connection.send = watched, watched_write


def patch_signing(endpoint: Any) -> None:
    """Let each request be made again with another body, because a changed request must be signed anew."""
    create = endpoint.Endpoint.create_request

    @functools.wraps(create)
    def watched(self: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        request = create(self, params, *args, **kwargs)
        if may_be_watched():
            request._stopwhen_remake = (
                request.body,
                lambda body: create(self, {**params, "body": body}, *args, **kwargs),
            )
        return request

    endpoint.Endpoint.create_request = watched


def _may_edit(request: Any) -> bool:
    """Say whether the request can be signed anew. It cannot if a `before-send` handler has replaced its body."""
    return hasattr(request, "_stopwhen_remake") and request._stopwhen_remake[0] is request.body


def _edited(request: Any, exchange: Exchange) -> Any:
    body = exchange.edits.body()
    if body is None:
        return request
    edited = request._stopwhen_remake[1](body)
    for name, value in request.headers.items():  # those of a `before-send` handler
        edited.headers.setdefault(name, value)
    return edited


def _exchange_for(request: Any) -> Exchange | None:
    parts = urlsplit(request.url)
    if not may_be_model_call(request.method, parts.path):
        return None
    body = request.body
    if hasattr(body, "seek"):  # a file, as `invoke_model` takes
        start, body = body.tell(), body.read()
        request.body.seek(start)
    return Exchange.of(
        f"{parts.scheme}://{parts.netloc}{parts.path}", parts.path, body, None, lambda: _may_edit(request)
    )


class _Events:
    """Stands in for the urllib3 response under an event stream."""

    def __init__(self, raw: Any, reader: ResponseReader) -> None:
        self._raw, self._reader = raw, reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        try:
            yield from self._reader.relay(self._raw.stream(*args, **kwargs))
        finally:
            if self._reader.connection.was_cut:
                self._raw.close()
                self._raw.release_conn()

    def close(self) -> None:
        self._reader.abandon()
        self._raw.close()

    def __del__(self) -> None:
        self._reader.abandon()
