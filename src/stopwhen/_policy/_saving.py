"""Take a plan's state out, and put it into another plan of the same shape."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Sequence
from typing import Any

from ._node import Node
from ._own_state import changed_attributes, is_custom, is_plain, outline, save_own, saves_itself, unsavable
from ._plan import Plan, own_plan
from ._record import ALREADY_TERMINATED, Reason, StopRecord, record_of
from ._saved import SavedNode, SavedStop, damaged
from ._styles import builtin_of, is_autogens_button
from ._tree import Branch

Shape = list[tuple[str, list[int]]]


def shape_of(nodes: Sequence[Node]) -> Shape:
    """List the kind of each node and the places of its children. A state resumes only in a plan of its shape."""
    places = {node: index for index, node in enumerate(nodes)}
    return [(_kind(node), [places[child] for child in node.children]) for node in nodes]


def _kind(node: Node) -> str:
    """Name a node by its class. Or and And go by their rule, whoever's class they are."""
    name = type(node.condition).__name__
    is_operator = bool(node.children) and name.startswith(("OrTermination", "AndTermination"))
    return name.partition("Termination")[0] if is_operator else name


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
    """List the limits of the built-ins, so that no code of the user's runs."""
    return [_gauge(leaf)[1] for leaf in plan.leaves if not is_custom(leaf.condition)]


def _gauge(leaf: Node) -> tuple[float | None, float | None]:
    """Give what a leaf has used, and its limit. Those of an account are not the run's."""
    with contextlib.suppress(Exception):  # nobody has asked for a user's `progress`, so its error must harm no run
        progress = leaf.condition.progress()
        if leaf.share is None and progress.limit is not None and math.isfinite(progress.used):
            return progress.used, progress.limit
    return None, None


def _stored_limit(leaf: Node) -> float | None:
    limit = _gauge(leaf)[1]
    return None if limit is None else float(limit)


class Saver:
    """Saves a plan's state. It is made when a run starts, to tell which custom conditions have changed since."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        users = [leaf for leaf in plan.leaves if is_custom(leaf.condition)]
        self._at_start = {leaf: outline(leaf.condition) for leaf in users if not saves_itself(leaf.condition)}
        self._inner = {leaf: Saver(own_plan(leaf.condition)) for leaf in users if isinstance(leaf.condition, Branch)}

    def save(self, problems: list[Exception]) -> list[SavedNode]:
        """Give the state of each node, and add to `problems` the error of each condition that cannot be saved."""
        saved = []
        for node, (kind, children) in zip(self._plan.nodes, shape_of(self._plan.nodes), strict=True):
            if children:
                saved.append(SavedNode(kind=kind, children=children, state=_composites_state(node)))
            else:
                saved.append(self._save_leaf(node, problems))
        return saved

    def _save_leaf(self, leaf: Node, problems: list[Exception]) -> SavedNode:
        condition = leaf.condition
        saved = SavedNode(kind=_kind(leaf), limit=_stored_limit(leaf))
        if not (leaf.traits.is_asked_anew or is_autogens_button(condition)):
            if leaf.record is not None and leaf.record is not ALREADY_TERMINATED:
                saved.stop = _saved_stop(leaf.record)
            if hasattr(builtin := builtin_of(condition), "save_state"):
                saved.state = builtin.save_state(condition)
        try:
            if saves_itself(condition):
                saved.custom = [save_own(condition)]
            elif leaf in self._at_start:
                changed = changed_attributes(condition, self._at_start[leaf])
                saved.attributes = copy.deepcopy({name: one for name, one in changed.items() if is_plain(one)})
                problems += filter(None, [unsavable(condition, changed)])
        except Exception as error:
            problems.append(error)
        if leaf in self._inner:
            saved.inside = self._inner[leaf].save(problems)
        return saved


def _composites_state(node: Node) -> Any:
    """Give a number for `times`, a pair for an action or a confirmed stop, or else the order of the firings."""
    if node.traits.note or node.traits.callback:
        return [node.count, len(node.due)] if node.count else None
    if node.traits.confirms_with is not None and node.record is not None:
        return [node.count, node.record.reason]
    if node.count:  # the firing that completed a `times` is its child's record, and is counted again on resuming
        return node.count - (node.record is not None) or None
    return list(node.order) or None


def _restore_composite(node: Node, state: Any) -> None:
    """Put back what `_composites_state` gave."""
    if isinstance(state, int):
        node.count = state
    elif state and (node.traits.note or node.traits.callback):
        (node.count, owed), node.unreported = state, []
        node.due = [node.children[0].record or record_of(node.condition, "", "stopwhen")] * owed
    elif state and node.traits.confirms_with is not None:
        node.count = state[0]
        if node.children[0].record is not None:  # or its limit has been raised
            node.count -= 1
            node.condition.take_answer(node, state[1])
    elif state:
        node.order = [index for index in state if node.children[index].record is not None]


def _saved_stop(record: StopRecord) -> SavedStop:
    """Keep the reason, and what was observed if that is a number. Anything else may be a model's text."""
    observed = record.firings[0].observed if len(record.firings) == 1 else None
    is_number = type(observed) in (int, float) and math.isfinite(observed)  # type: ignore[arg-type]
    return SavedStop(reason=record.reason, source=record.source, observed=observed if is_number else None)


def restore(plan: Plan, saved: Sequence[SavedNode]) -> None:
    """Put a saved state into a plan. Raises ValueError if the state is damaged, or is of another shape."""
    require_shape(plan.nodes, saved)
    plan.start()
    for node, own in zip(plan.nodes, saved, strict=True):
        if node.rule is None:
            _restore_leaf(node, own)
        elif node.record is None:
            _restore_composite(node, own.state)
            node.rule.settle(node)
    plan.conclude([])
    # A limit may have been lowered, or reached by calls that were in flight at a stop.
    reached = [leaf for leaf in plan.active if leaf.has_stock_rule and _is_reached(leaf)]
    plan.conclude([(leaf, record) for leaf in reached if (record := _fired_anew(leaf))])


def _restore_leaf(leaf: Node, saved: SavedNode) -> None:
    condition = leaf.condition
    if saved.state is not None:
        try:
            builtin_of(condition).load_state(condition, saved.state)
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
            damaged(f"the state of its {saved.kind} has other fields")
    if saved.custom and saves_itself(condition):
        condition.load_state(saved.custom[0])
    for name, value in saved.attributes.items():
        # A saved state replaces no method, and no object of the user's.
        if is_custom(condition) and is_plain(getattr(condition, name, None)):
            object.__setattr__(condition, name, copy.deepcopy(value))
    if saved.inside is not None and isinstance(condition, Branch):
        restore(own_plan(condition), saved.inside)
    if saved.stop is not None and leaf.record is None:
        _restore_stop(leaf, saved, saved.stop)


def _restore_stop(leaf: Node, saved: SavedNode, stop: SavedStop) -> None:
    """Fire a leaf that had fired when it was saved, unless its limit, or one inside it, has been raised since."""
    condition, limit = leaf.condition, _gauge(leaf)[1]
    record = record_of(condition, Reason(stop.reason, limit=limit, observed=stop.observed), stop.source)
    if saved.limit == _stored_limit(leaf):
        if saved.inside is None or own_plan(condition).root.record or not any(node.stop for node in saved.inside):
            leaf.fire(record)
    elif _is_reached(leaf):
        leaf.fire((leaf.has_stock_rule and _fired_anew(leaf)) or record)


def _is_reached(leaf: Node) -> bool:
    used, limit = _gauge(leaf)
    return used is not None and limit is not None and used >= limit


def _fired_anew(leaf: Node) -> StopRecord | None:
    verdict = leaf.judge_offline(())
    return verdict if isinstance(verdict, StopRecord) else None
