"""Make botocore sign a changed request anew, and not retry a refusal. The seam itself is in urllib3."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from .._run._refusal import Refusal
from ._urllib3 import signer
from ._watchers import may_be_watched


def patch_sending(httpsession: Any) -> None:
    """Give the seam in urllib3 a way to sign, and unwrap a refusal from the error that botocore would retry."""
    send = httpsession.URLLib3Session.send

    @functools.wraps(send)
    def watched(session: Any, request: Any) -> Any:
        if not may_be_watched():
            return send(session, request)
        body, remake = getattr(request, "_stopwhen_remake", (None, None))

        def sign(edited: bytes) -> Mapping[str, Any]:
            assert remake is not None
            return {**request.headers, **remake(edited).headers}  # with those of a `before-send` handler

        try:
            with signer.holding(sign if remake and body is request.body else None):  # a handler may have replaced it
                return send(session, request)
        except httpsession.HTTPClientError as error:
            if isinstance(refusal := error.kwargs.get("error"), Refusal):
                raise refusal from None
            raise

    httpsession.URLLib3Session.send = watched


def patch_signing(endpoint: Any) -> None:
    """Let each request be made again with another body."""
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
