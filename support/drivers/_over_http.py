"""A scripted `Model` behind OpenAI's chat completions API, for drivers that use a real client.

The model's steps run on the event loop that asked for the URL, and are cancelled if the client hangs up.
"""

import asyncio
import atexit
import functools
import itertools
import weakref
from types import SimpleNamespace

from support.sdks import Chat
from support.server import Rejection, Reply, Server, call

from ._scripted import TOKENS, Request

_models, _loops, _numbers = weakref.WeakValueDictionary(), weakref.WeakKeyDictionary(), itertools.count()


def url_of(model):
    key = str(next(_numbers))
    _models[key], _loops[model] = model, asyncio.get_running_loop()
    return f"{_server().root}/{key}/v1"


def sdk_for(model, mode="async"):
    """OpenAI's client for the model. It keeps no connection, so it need not be closed."""
    return Chat(SimpleNamespace(url=url_of(model)), mode, max_retries=0).client


@functools.cache
def _server():
    server = Server.strict(_ask_its_model)
    atexit.register(server.__enter__().__exit__)
    return server


def _ask_its_model(request):
    model = _models[request.path.split("/")[1]]
    return asyncio.run_coroutine_threadsafe(_answer(model, request.body["messages"]), _loops[model])


async def _answer(model, messages):
    task = [_text(message) for message in messages if message["role"] == "user"][-1]
    try:
        # The server has rejected any request with an unanswered call.
        reply = await model.reply(Request(task, list(map(_text, messages)), unanswered=set()))
    except Exception as error:
        return Rejection(repr(error), 503)
    return Reply(*filter(None, [reply.text]), *(call(one.name) for one in reply.calls), usage=TOKENS)


def _text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
