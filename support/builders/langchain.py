"""Inputs, tools and real chat models for LangChain's agents and graphs."""

import contextlib

from pydantic import BaseModel

import stopwhen as sw
from support.drivers import Call
from support.drivers.langchain import before_stand_in
from support.server import Server

LAST, NOTE, PING = "Answer now.", "Try another way.", Call("ping")
GO = {"messages": "go"}
THREAD = {"configurable": {"thread_id": "1"}}


def ping() -> str:
    """Answer at once."""
    return "pong"


def kinds(state):
    return [message.type for message in before_stand_in(state["messages"])]


class Answer(BaseModel):
    value: int


def calls(count):
    return sw.MaxToolCallTermination(count)


@contextlib.contextmanager
def provider(api, *steps):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    with Server.strict(*steps) as server:
        options = {"api_key": "unused", "max_retries": 0, "stream_usage": True}
        if api == "anthropic":
            yield server, ChatAnthropic(model="claude-sonnet-4-5", base_url=server.root, **options)
        else:
            yield server, ChatOpenAI(model="gpt-4o", base_url=server.url, use_responses_api=api != "chat", **options)
        assert not server.rejected
