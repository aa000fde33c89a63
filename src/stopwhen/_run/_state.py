"""The phase of a run, and every decision that follows from it. Nothing here does I/O, locks or reads a clock.

Theory of operation
-------------------

A run only moves to the right, and may skip phases:

    RUNNING -> LAST_CALL_DUE -> LAST_CALL_SENT -> STOPPED -> CUT

- `fire` takes the policy's verdict. If that carries a wrap-up's instruction, a last call is due. If not, the run stops.
- `take_last_call` makes one model call the last, and `settle` stops the run, with or without that call's answer.
- `stop` takes a stop from outside: a handle's, or an enclosing run's.
- A stop is gentle: what is in flight finishes. A `cut` also cancels that. A deadline or a button (`alarm`), a veto of a
  tool call and a condition's error each turn a stop into a cut.
- While a last call is owed, a veto or a deadline *inside* a wrap-up makes the run *urgent* instead: its tools are
  cancelled, and the last call goes on until the grace runs out in a cut. A deadline outside every wrap-up is a plain
  verdict, so it cuts the last call at once.

Whoever opens a model call states its `Role`, and `may_send` looks that up:

| phase          | OWN           | HOOK                          | CHECK  | NESTED                |
|----------------|---------------|-------------------------------|--------|-----------------------|
| RUNNING        | send          | send                          | send   | send                  |
| LAST_CALL_DUE  | send, as last | send                          | send   | unless spent or urgent|
| LAST_CALL_SENT | only that one | send                          | send   | refuse                |
| STOPPED        | refuse        | unless spent with no answer   | send   | unless spent          |
| CUT            | refuse        | refuse                        | refuse | refuse                |

Only HTTP enforces this. A run that its caller has cancelled is cut with no reason to refuse by, and refuses nothing.
A run is *spent* once a limit on spend has had a part in ending it. A hard cap may refuse a call in any role.
"""

from __future__ import annotations

from enum import Enum, auto

from .._policy._record import StopRecord


class Phase(Enum):
    RUNNING = auto()
    LAST_CALL_DUE = auto()
    LAST_CALL_SENT = auto()
    STOPPED = auto()
    CUT = auto()


class Role(Enum):
    """What a model call is to a run."""

    #: The agent's call for its next reply.
    OWN = auto()
    #: A call that the framework's hooks make around that one, such as a summariser's.
    HOOK = auto()
    #: A check on a reply that is already paid for: a guardrail's, a validator's or a condition's call.
    CHECK = auto()
    #: Any other work: a tool's call, a sub-agent's or a selector's.
    NESTED = auto()


class Kind(Enum):
    """Who tells a run what happens in it, and who tells its model to answer."""

    #: A driver sees each model call, and steers it.
    DRIVER = auto()
    #: A driver sees only messages, as on a graph's edge, so HTTP steers.
    EDGE = auto()
    #: HTTP and the runs inside tell it, and steer.
    BLOCK = auto()
    #: Its owner reports each call, and nobody steers.
    REPORTED = auto()


class RunState:
    """A run's phase and flags. With `bars_nested_work`, as in a `stop_when` block, every stop counts as on spend."""

    def __init__(self, *, bars_nested_work: bool = False) -> None:
        self.phase = Phase.RUNNING
        #: Why the run is ending, from the first verdict on.
        self.record: StopRecord | None = None
        #: What a condition raised.
        self.error: BaseException | None = None
        self.is_spent = bars_nested_work
        self.is_urgent = False
        #: Whether a condition that reads a stream has cut the run.
        self.is_cut_by_stream = False
        #: Whether the run has returned to its caller.
        self.is_closed = False

        #: False where nobody could tell the model to answer, and while a stop would be the run's starting point.
        self.can_wrap_up = False
        #: Whether a last call has come due, and whether one has been sent that no cut has given up.
        self.has_wrapped_up = self.has_sent_last_call = False
        #: The call that is the last. None again while a failed one may be retried.
        self.last_call: object = None
        self.grace_ends_at: float | None = None
        self._remark = ""

    @property
    def owes_answer(self) -> bool:
        """Whether the policy has fired, and the last call is yet to come or to end."""
        return self.phase is Phase.LAST_CALL_DUE or self.phase is Phase.LAST_CALL_SENT

    @property
    def last_stop(self) -> StopRecord | None:
        return None if self.record is None or self.owes_answer else self.record

    @property
    def stopped(self) -> bool:
        """Whether a stop or a condition's error has ended the run. A run that its caller cancels is only cut."""
        return self.error is not None or self.last_stop is not None

    @property
    def is_cut(self) -> bool:
        return self.phase is Phase.CUT

    def may_send(self, role: Role, call: object = None) -> bool:
        """Say whether a model call in that role may start."""
        match self.phase:
            case Phase.RUNNING:
                return True
            case Phase.LAST_CALL_DUE:
                return role is not Role.NESTED or not (self.is_spent or self.is_urgent)
            case Phase.LAST_CALL_SENT:
                return self.last_call in (None, call) if role is Role.OWN else role is not Role.NESTED
            case Phase.STOPPED:
                if role in (Role.OWN, Role.CHECK):
                    return role is Role.CHECK
                has_answer = self.record is not None and self.record.wrapped_up
                return not self.is_spent or (role is Role.HOOK and has_answer)
            case Phase.CUT:
                return not self.stopped

    @property
    def may_start_tool(self) -> bool:
        """Whether a tool that a response has asked for may start. A gentle stop does not forbid that."""
        return not (self.is_cut or self.is_urgent or self.has_sent_last_call)

    def fire(self, record: StopRecord, *, on_spend: bool = False) -> None:
        """Take the policy's verdict. While a last call is owed, a later verdict replaces it."""
        if self.last_stop is not None:
            return
        if record.instruction is None or not self.can_wrap_up or self.is_cut:
            self.stop(record, on_spend=on_spend)
            return
        self.record, self.has_wrapped_up = record, True
        self.is_spent |= on_spend
        if self.phase is Phase.RUNNING:
            self.phase = Phase.LAST_CALL_DUE

    def stop(self, record: StopRecord, *, on_spend: bool = False) -> None:
        """Stop gently, without waiting for any last call. The first stop's record stays."""
        self.is_spent |= on_spend
        if self.last_stop is None:
            self.record = record if record.instruction is None else record.replace(instruction=None)
            self.phase = Phase.CUT if self.is_cut else Phase.STOPPED

    def take_last_call(self, call: object) -> str | None:
        """Make `call` the last if one is owed and no other call is that. Gives the instruction for the model."""
        if not self.wants_last_call(call) or self.record is None:
            return None
        self.phase, self.last_call, self.has_sent_last_call = Phase.LAST_CALL_SENT, call, True
        return self.record.instruction

    def wants_last_call(self, call: object) -> bool:
        return self.owes_answer and self.last_call in (None, call)

    def give_back(self, call: object) -> None:
        """Let another call be the last, because this one never reached the model."""
        if self.owes_answer and self.last_call is call:
            self.last_call = None

    def add_remark(self, remark: str) -> None:
        """Have the reason end with what a hard cap has done to the last call."""
        self._remark = remark

    def settle(self, *, is_answered: bool) -> None:
        """End a wrap-up, or correct whether a wrap-up that has ended gave the answer."""
        if self.record is None:
            return
        if self.owes_answer:
            with_remark = f"{self.record.reason.removesuffix('.')}. {self._remark}"
            self.stop(self.record.replace(reason=with_remark) if self._remark else self.record)
        if self.record.wrapped_up is not is_answered:
            self.record = self.record.replace(wrapped_up=is_answered)

    def alarm(self, grace: float | None, now: float) -> None:
        """Act on a deadline or a button that has fired. `grace` is that of its wrap-up, if it has one."""
        if grace is not None and (self.owes_answer or self.has_sent_last_call or self.grace_ends_at is not None):
            if self.grace_ends_at is None:
                self.grace_ends_at, self.is_urgent = now + grace, True
            self.pass_time(now)
        elif self.phase is Phase.STOPPED:
            self.cut()

    def pass_time(self, now: float) -> None:
        """Cut the run if its grace has run out."""
        if self.grace_ends_at is not None and now >= self.grace_ends_at:
            self.cut()

    def veto(self) -> None:
        """Keep the tools that a response has asked for from starting, because a condition has fired on the request."""
        if self.owes_answer:
            self.is_urgent = True
        elif self.stopped:
            self.cut()

    def make_urgent(self) -> None:
        """Leave time only for the last call, which this run is to make for an urgent block around it."""
        self.is_urgent = True

    def cut(self, *, by_stream: bool = False) -> None:
        """Let nothing start, and have what is in flight cancelled. A last call that is owed is given up."""
        if self.owes_answer:
            self.settle(is_answered=False)
            self.has_sent_last_call = False
        self.phase = Phase.CUT
        self.is_cut_by_stream |= by_stream

    def fail(self, error: BaseException) -> None:
        """Cut the run because a condition has raised. A stop that was waiting for a last call is dropped."""
        self.error = self.error or error
        self.record, self.phase = self.last_stop, Phase.CUT

    def close(self) -> None:
        self.is_closed = True
