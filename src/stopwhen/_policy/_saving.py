"""Take a plan's state out, and put it into another plan of the same shape."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ._adapter import is_autogens_button
from ._composite import Composite, own_plan
from ._nodes import Action, Leaf, Node, Quorum, Times
from ._own_state import has_pair, is_users, outline, save_own, unsavable
from ._plan import Plan
from ._record import ALREADY_TERMINATED, Firing, StopRecord, record_of
from ._saved import SavedNode, SavedStop, damaged

Shape = list[tuple[str, list[int]]]


def shape_of(nodes: Sequence[Node]) -> Shape:
    places = {node: index for index, node in enumerate(nodes)}
    return [(_kind(node), [places[child] for child in node.children]) for node in nodes]


def _kind(node: Node) -> str:
    """Or and And go by their rule, whoever's class they are."""
    if type(node) is Quorum and type(node.condition).__name__.startswith(("OrTermination", "AndTermination")):
        return type(node.condition).__name__.partition("Termination")[0]
    return type(node.condition).__name__


def require_shape(nodes: Sequence[Node], saved: Sequence[SavedNode]) -> None:
    own, theirs = shape_of(nodes), [(node.kind, node.children) for node in saved]
    if own != theirs:
        raise ValueError(
            f"resume is from a policy of another shape: it has {_in_words(theirs)}, and this one {_in_words(own)}. "
            "Only limits may differ. Pass the same conditions in the same order, or None to start anew."
        )


def _in_words(shape: Shape) -> str:
    words: list[str] = []
    for kind, children in shape:
        inside = ", ".join(words[index] for index in children if index < len(words))
        words.append((f"{kind}({inside})" if children else kind)[:300])
    return words[-1] if words else "nothing"


def limits_of(plan: Plan) -> list[float | None]:
    """Of the built-ins, so that no code of the user's runs."""
    return [_gauge(leaf)[1] for leaf in plan.leaves if not is_users(leaf.condition)]


def _gauge(leaf: Leaf) -> tuple[float | None, float | None]:
    """Used and limit. Those of an account are not the run's."""
    used = limit = None
    if not is_users(leaf.condition):
        used, limit, _ = leaf.condition._stopwhen_gauge()  # type: ignore[attr-defined]
    else:
        with contextlib.suppress(Exception):  # nobody has asked for its progress, so its error must harm no run
            progress = leaf.progress([])
            used, limit = float(progress.used), float(progress.limit)  # type: ignore[arg-type]
    return (None, None) if leaf.share or limit is None or not math.isfinite(limit) else (used, limit)


class Saver:
    """Made when a run starts, so that it can tell which of the users' conditions have changed since."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        users = [leaf for leaf in plan.leaves if is_users(leaf.condition)]
        self._at_start = {leaf: outline(leaf.condition) for leaf in users if not has_pair(leaf.condition)}
        self._inner = {leaf: Saver(own_plan(leaf.condition)) for leaf in users if isinstance(leaf.condition, Composite)}

    def take(self, problems: list[Exception]) -> Callable[[], list[SavedNode]]:
        """The state as it is now. The function spells it out, and may be called after the plan's reset."""
        places = {node: index for index, node in enumerate(self._plan.nodes)}
        parts = [
            self._take_leaf(node, problems) if isinstance(node, Leaf) else _take_composite(node, places)
            for node in self._plan.nodes
        ]
        return lambda: [part() for part in parts]

    def _take_leaf(self, leaf: Leaf, problems: list[Exception]) -> Callable[[], SavedNode]:
        condition, custom = leaf.condition, None
        if leaf.is_remote or is_autogens_button(condition) or getattr(condition, "_stopwhen_is_asked_anew", False):
            record, state = None, None
        else:
            record = None if leaf.record is ALREADY_TERMINATED else leaf.record
            state = getattr(condition, "_stopwhen_state_now", lambda: None)()
        try:
            if has_pair(condition):
                custom = [save_own(condition)]
            elif leaf in self._at_start:
                problems += filter(None, [unsavable(condition, self._at_start[leaf], has_fired=bool(leaf.record))])
        except Exception as error:
            problems.append(error)
        limit, inside = _gauge(leaf)[1], self._inner[leaf].take(problems) if leaf in self._inner else None
        return lambda: SavedNode(
            kind=_kind(leaf),
            limit=None if limit is None else float(limit),
            stop=_saved_stop(record) if record else None,
            state=None if state is None else _dumped(condition, state),
            custom=custom,
            inside=inside and inside(),
        )


def _take_composite(node: Node, places: dict[Node, int]) -> Callable[[], SavedNode]:
    # The firing that completed a `times` is its child's record, and is counted again on resuming.
    state = node.firings - bool(node.record and node.firings) if isinstance(node, Times) else None
    order = list(node.fired) if isinstance(node, Quorum) else None
    if isinstance(node, Action) and node.times:
        order = [node.times, len(node.due)]
    children = [places[child] for child in node.children]
    return lambda: SavedNode(kind=_kind(node), children=children, state=state or order or None)


def _dumped(condition: Any, state: Any) -> Any:
    return _type_adapter(condition._stopwhen_new_state).dump_python(condition._stopwhen_stored(state), mode="json")


def _saved_stop(record: StopRecord) -> SavedStop:
    """What was observed is kept only if it is a number, since it may be a model's text."""
    observed = record.firings[0].observed if len(record.firings) == 1 else None
    is_number = type(observed) in (int, float) and math.isfinite(observed)  # type: ignore[arg-type]
    return SavedStop(reason=record.reason, source=record.source, observed=observed if is_number else None)


@functools.cache
def _type_adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def restore(plan: Plan, saved: Sequence[SavedNode]) -> None:
    require_shape(plan.nodes, saved)
    plan.start()
    pairs = list(zip(plan.nodes, saved, strict=True))
    for node, own in pairs:
        if isinstance(node, Leaf):
            _restore_leaf(node, own)
        elif node.record is None:
            if isinstance(node, Times):
                node.firings = own.state or 0
            elif isinstance(node, Action) and own.state:
                (node.times, owed), node.unreported = own.state, []
                node.due = [node.children[0].record or record_of(node.condition, "", "stopwhen")] * owed
            elif isinstance(node, Quorum):
                records = ((index, node.children[index].record) for index in own.state or ())
                node.fired = {index: record for index, record in records if record is not None}
            node.settle()
    plan.conclude([])
    # A limit may have been lowered, or reached by calls that were in flight at a stop.
    reached = [leaf for leaf in plan.active if leaf.has_stock_rule and _is_reached(leaf)]
    plan.conclude([(leaf, record) for leaf in reached if (record := _fired_anew(leaf))])


def _restore_leaf(leaf: Leaf, saved: SavedNode) -> None:
    condition: Any = leaf.condition
    if saved.state is not None:
        try:
            condition._stopwhen_restore(_type_adapter(condition._stopwhen_new_state).validate_python(saved.state))
        except ValidationError:
            damaged(f"the state of its {saved.kind} has other fields")
    if saved.custom and has_pair(condition):
        condition.load_state(saved.custom[0])
    if saved.inside is not None and isinstance(condition, Composite):
        restore(own_plan(condition), saved.inside)
    if saved.stop is None or leaf.record is not None:
        return
    stop, limit = saved.stop, _gauge(leaf)[1]
    record = StopRecord(stop.reason, stop.source, (Firing(condition, stop.reason, limit, stop.observed),))
    if saved.limit == (None if limit is None else float(limit)):
        if saved.inside is None or own_plan(condition).root.record or not any(node.stop for node in saved.inside):
            leaf.fire(record)
    elif _is_reached(leaf):
        leaf.fire((leaf.has_stock_rule and _fired_anew(leaf)) or record)


def _is_reached(leaf: Leaf) -> bool:
    used, limit = _gauge(leaf)
    return used is not None and limit is not None and used >= limit


def _fired_anew(leaf: Leaf) -> StopRecord | None:
    verdict = leaf.rule()(())
    return verdict if isinstance(verdict, StopRecord) else None
