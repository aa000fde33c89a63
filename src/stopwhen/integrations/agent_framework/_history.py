"""Store the messages that a stop has kept out of a session's history.

Ordinary history is written when the agent's run ends. But a history that the service keeps, or that is written at each
model call, learns of a message only with the next call, which the stop has prevented.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agent_framework import Agent, AgentResponse, AgentSession, Content, HistoryProvider, Message, SessionContext

from ..._run._responses import NO_ANSWER
from ._internals import is_from_a_provider
from ._messages import contents_of, new_input

_UNSENT = "stopwhen_unsent"


class _Answered(SessionContext):
    response: AgentResponse[Any] | None = None  # read-only in the base


class History:
    """One turn's view of its session. Messages that the service has yet to get wait in `session.state`."""

    def __init__(self, agent: Agent[Any], session: AgentSession | None, options: Mapping[str, Any] | None) -> None:
        self._agent, self._session, self._options = agent, session, options or {}
        self._unsent: list[Message] = []
        self._service_id = None if session is None else session.service_session_id

    def before_call(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Give the messages to send, after any that an earlier stop kept from the service."""
        if self._session is None:
            return messages
        self._service_id = self._session.service_session_id
        if _UNSENT not in self._session.state:
            return messages
        self._unsent = self._session.state.pop(_UNSENT)
        return [*self._unsent, *messages]

    def after_call(self) -> None:
        """Forget the waiting messages, because the service has them now."""
        self._unsent = []

    def after_turn(self) -> None:
        """Put the waiting messages back in the session, if no model call has delivered them."""
        if self._session is not None and self._unsent:
            self._session.state.setdefault(_UNSENT, self._unsent)

    def forget_cut_call(self) -> None:
        """Go back to the service's last finished response. A stream names its own response in the first update."""
        if self._session is not None:
            self._session.service_session_id = self._service_id

    async def keep(self, unsent: Sequence[Message], partial_reply: Sequence[Message]) -> None:
        """Store the messages of a refused or cut call, and its reply so far, if the history relies on that call."""
        if (session := self._session) is None:
            return
        unsent = [message for message in unsent if not is_from_a_provider(message)]  # which will supply it again
        if self._is_kept_by_service(session):
            said = list(contents_of(partial_reply, "text"))  # the service knows none of its calls
            session.state[_UNSENT] = [*unsent, Message("assistant", said)] if said else unsent
        elif self._agent.require_per_service_call_history_persistence:
            await self._write(session, reversed(self._providers), unsent, partial_reply)

    async def keep_all(self, messages: Sequence[Message], unchecked: Sequence[Message]) -> None:
        """Store the messages of a run that has not reached its end. Each provider may have the start of them.

        Those that are `unchecked` lose their words, in place, and so also in a history that holds the same objects. A
        provider that has already written them outside the process keeps them.
        """
        original = list(map(_fingerprint, messages))
        for message in unchecked:
            message.contents = [Content.from_text(NO_ANSWER)]
        if (session := self._session) is None:
            return
        if self._is_kept_by_service(session):
            session.state[_UNSENT] = [*session.state.get(_UNSENT, self._unsent), *new_input(messages)]
            return
        edited = list(map(_fingerprint, messages))
        for provider in (one for one in self._providers if one.load_messages):
            state = session.state.setdefault(provider.source_id, {})
            latest = (await provider.get_messages(session.session_id, state=state))[-len(messages) :]
            stored = list(map(_fingerprint, latest))
            rest = messages[max(_overlap(stored, original), _overlap(stored, edited)) :]
            first_reply = next((index for index, one in enumerate(rest) if one.role == "assistant"), len(rest))
            await self._write(session, [provider], list(rest[:first_reply]), rest[first_reply:])

    @property
    def _providers(self) -> list[HistoryProvider]:
        return [provider for provider in self._agent.context_providers if isinstance(provider, HistoryProvider)]

    async def _write(
        self, session: AgentSession, providers: Iterable[HistoryProvider], sent: list[Message], reply: Sequence[Message]
    ) -> None:
        context = _Answered(session_id=session.session_id, input_messages=sent)
        context.response = AgentResponse(messages=reply)
        for provider in providers:
            state = session.state.setdefault(provider.source_id, {})
            await provider.after_run(agent=self._agent, session=session, context=context, state=state)

    def _is_kept_by_service(self, session: AgentSession) -> bool:
        store = self._options.get("store", self._agent.default_options.get("store"))
        stores = getattr(self._agent.client, "STORES_BY_DEFAULT", False) if store is None else store
        is_loaded_here = any(provider.load_messages for provider in self._providers)
        return session.service_session_id is not None or (bool(stores) and not is_loaded_here)


def _overlap(stored: list[object], new: list[object]) -> int:
    """Count the items at the start of `new` with which `stored` already ends."""
    return max(count for count in range(len(stored) + 1) if stored[len(stored) - count :] == new[:count])


def _fingerprint(message: Message) -> object:
    return message.role, message.text, {content.call_id for content in message.contents}
