"""Keeps what a stop left unsent, in the sessions whose history is written by model calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from agent_framework import Agent, AgentResponse, AgentSession, Content, HistoryProvider, Message, SessionContext

from ..._run._responses import NO_ANSWER
from ._internals import is_from_a_provider
from ._messages import contents_of, new_input

_OWED = "stopwhen_unsent"


class _Answered(SessionContext):
    response: AgentResponse[Any] | None = None  # read-only in the base


class History:
    def __init__(self, agent: Agent[Any], session: AgentSession | None, options: Mapping[str, Any] | None) -> None:
        self._agent, self._session, self._options = agent, session, options or {}
        self._owed: list[Message] = []
        self._service_id = None if session is None else session.service_session_id

    def before_call(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Gives the messages to send, after any that an earlier stop kept from the service."""
        if self._session is None:
            return messages
        self._service_id = self._session.service_session_id
        if _OWED not in self._session.state:
            return messages
        self._owed = self._session.state.pop(_OWED)
        return [*self._owed, *messages]

    def after_call(self) -> None:
        self._owed = []

    def after_turn(self) -> None:
        if self._session is not None and self._owed:
            self._session.state.setdefault(_OWED, self._owed)

    def forget_cut_call(self) -> None:
        """A stream names its response in the first update, and the service never finished this one."""
        if self._session is not None:
            self._session.service_session_id = self._service_id

    async def keep(self, unsent: Sequence[Message], partial_reply: Sequence[Message]) -> None:
        """Ordinary history needs no help: the framework writes it when the agent's run ends."""
        agent, session = self._agent, self._session
        if session is None:
            return
        unsent = [message for message in unsent if not is_from_a_provider(message)]  # which will supply it again
        providers = [provider for provider in agent.context_providers if isinstance(provider, HistoryProvider)]
        if session.service_session_id is not None or (self._stores() and not any(p.load_messages for p in providers)):
            said = list(contents_of(partial_reply, "text"))  # the service knows none of its calls
            session.state[_OWED] = [*unsent, Message("assistant", said)] if said else unsent
        elif agent.require_per_service_call_history_persistence:
            context = _Answered(session_id=session.session_id, input_messages=unsent)
            context.response = AgentResponse(messages=partial_reply)
            for provider in reversed(providers):
                state = session.state.setdefault(provider.source_id, {})
                await provider.after_run(agent=agent, session=session, context=context, state=state)

    async def keep_all(self, messages: Sequence[Message], unchecked: Sequence[Message]) -> None:
        """Store the messages of a run that has not reached its end. Each provider may have the start of them.

        Those that are `unchecked` lose their words, in place, and so also in a history that holds the same objects.
        """
        agent, session = self._agent, self._session
        marks_before = list(map(_mark, messages))
        for message in unchecked:
            message.contents = [Content.from_text(NO_ANSWER)]
        if session is None:
            return
        providers = [one for one in agent.context_providers if isinstance(one, HistoryProvider) and one.load_messages]
        if session.service_session_id is not None or (self._stores() and not providers):
            session.state[_OWED] = [*session.state.get(_OWED, self._owed), *new_input(messages)]
            return
        marks = list(map(_mark, messages))
        for provider in providers:
            state = session.state.setdefault(provider.source_id, {})
            stored = list(map(_mark, (await provider.get_messages(session.session_id, state=state))[-len(marks) :]))
            counts = range(len(stored) + 1)
            known = max(n for n in counts if stored[len(stored) - n :] in (marks[:n], marks_before[:n]))
            rest = messages[known:]
            first_reply = next((index for index, one in enumerate(rest) if one.role == "assistant"), len(rest))
            context = _Answered(session_id=session.session_id, input_messages=list(rest[:first_reply]))
            context.response = AgentResponse(messages=rest[first_reply:])
            await provider.after_run(agent=agent, session=session, context=context, state=state)

    def _stores(self) -> bool:
        store = self._options.get("store", self._agent.default_options.get("store"))
        return bool(getattr(self._agent.client, "STORES_BY_DEFAULT", False) if store is None else store)


def _mark(message: Message) -> object:
    return message.role, message.text, {content.call_id for content in message.contents}
