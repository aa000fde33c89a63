"""Say what a policy asks of a driver, and warn of the parts that cannot do what their names suggest."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from .._compat import AnyCondition, autogen_name
from .._policy._chunks import checks_chunks
from .._policy._compile import compile_tree
from .._policy._composite import Composite
from .._policy._plan import Plan
from .._policy._styles import builtin_of, has_stock_rule
from .._policy._tree import conditions_in
from .._warn import warn
from ..conditions import (
    HandoffTermination,
    IdleTermination,
    MaxMessageTermination,
    MaxToolCallTermination,
    StopMessageTermination,
    TimeoutTermination,
)
from ._evaluator import may_veto

_EXPECTED_IN_MID_TURN = {"TimeoutTermination", "ExternalTermination", "TokenUsageTermination"}


@dataclass(frozen=True)
class Needs:
    """What a policy asks of a driver, beyond a stop between two model calls."""

    #: The policy may end a call in flight, or keep a tool from starting.
    cuts: bool
    limits_spend: bool
    #: The policy has a deadline or an idle limit.
    has_clock: bool
    #: The policy has a wrap-up or a nudge.
    steers: bool


def needs_of(policy: AnyCondition) -> Needs:
    nodes = compile_tree(policy)
    return Needs(
        cuts=any(
            node.traits.cuts
            or (node.traits.is_hard and node.traits.limits_spend)
            or (not node.children and (may_veto(node) or checks_chunks(node.condition)))
            for node in nodes
        ),
        limits_spend=any(node.traits.limits_spend for node in nodes),
        has_clock=any(isinstance(node.condition, TimeoutTermination | IdleTermination) for node in nodes),
        steers=any(node.traits.note or node.traits.grace is not None for node in nodes),
    )


def warn_of_late_limits(policy: AnyCondition) -> None:
    """Warn of each limit that a user would expect to act in mid-turn, and that is checked only between replies."""
    for leaf in compile_tree(policy):
        if leaf.children or leaf.mid_turn:
            continue
        condition = leaf.condition
        name = autogen_name(type(condition))
        if name in _EXPECTED_IN_MID_TURN:
            warn(
                f"AutoGen's own {name} is checked only between replies, so it cannot act on a turn in progress. "
                f"Import {name} from stopwhen.conditions instead.",
                stacklevel=3,
            )
        elif isinstance(condition, Composite) and any(
            inner.mid_turn for inner in compile_tree(condition, open_root=True)
        ):
            warn(
                f"{type(condition).__name__} overrides a method of its composite, so the conditions inside it are "
                "checked only between replies. Move time, spend and button conditions out of it with `|`.",
                stacklevel=3,
            )


def warn_of_idle_conditions(policy: AnyCondition, where: str, *kinds: type) -> None:
    """Warn of each condition that waits for a kind of message which the framework does not have."""
    for condition in conditions_in(policy):
        if has_stock_rule(condition) and isinstance(condition, (StopMessageTermination, *kinds)):
            warn(f"{condition!r:.200} never fires in {where}, which has no such message. Remove it.", stacklevel=3)


def _names_in(policy: AnyCondition) -> Iterator[tuple[AnyCondition, str]]:
    """Yield each source and handoff target that the policy names, with its condition."""
    for condition in filter(builtin_of, conditions_in(policy)):
        arguments = vars(condition)
        names = [*(arguments.get("_sources") or ()), *map(arguments.get, ("_source", "_target", "_author"))]
        yield from ((condition, name) for name in names if name)


def warn_of_unknown_names(policy: AnyCondition, known: Collection[str]) -> None:
    """Warn of each source or handoff target in the policy that is none of the `known` names."""
    for condition, name in _names_in(policy):
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
            warn(
                f"{condition!r:.200} names {name!r}, which is no agent of the team, so it may never fire. "
                f"Did you mean {nearest[0]!r}?",
                stacklevel=3,
            )


def warn_of_names_in_http(policy: AnyCondition) -> None:
    """Warn of each condition on an agent's name or a handoff, in a block whose calls only HTTP has shown."""
    for condition, name in _names_in(policy):
        if name != "assistant" or isinstance(condition, HandoffTermination):
            warn(
                f"{condition!r:.200} never fires for {name!r} in this stop_when block. HTTP shows no agent's name "
                "and no handoff, so every source is 'assistant'. Add your framework's integration, or leave it out."
            )


def bounds_every_run(plan: Plan) -> bool:
    """Say whether the policy has a limit on messages, tools, spend or time that alone ends a run which goes on."""
    for leaf in plan.decisive():
        condition = leaf.condition
        counts_every_tool = isinstance(condition, MaxToolCallTermination) and condition._tools is None
        is_limit = isinstance(condition, MaxMessageTermination | TimeoutTermination) or leaf.traits.limits_spend
        sees_all = (is_limit or counts_every_tool) and leaf.has_stock_rule and leaf.sources is None
        if sees_all and (leaf.share is not None or condition.progress().limit is not None):
            return True
    return False
