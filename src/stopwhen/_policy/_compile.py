"""Lay a tree of conditions out as the flat list of nodes that a plan steps through."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from .._compat import AnyCondition
from ._config import PROVIDERS
from ._copy import fresh_copy
from ._node import Node, Rule
from ._styles import overrides_of
from ._tree import Branch, children_of, fold, operator_of


class _Place(NamedTuple):
    """A condition, and what it is shown there: from when on, and from whom."""

    condition: AnyCondition
    timeline: int = 0
    sources: frozenset[str] | None = None
    is_under_users_reset: bool = False

    def key(self) -> Hashable:
        return id(self.condition), self.timeline, self.sources


def compile_tree(root: AnyCondition, *, open_root: bool = False) -> list[Node]:
    """List the nodes of a tree, children first.

    An instance that is shown the same in two branches gets one node. Where it is shown different things, as under two
    `only_from`, each further place gets a copy. A composite whose rule a user has overridden is a leaf, unless it is
    the root and `open_root` is set.
    """
    nodes: list[Node] = []
    timelines: dict[Hashable, int] = {}
    placed: set[int] = set()

    def overrides(condition: AnyCondition) -> frozenset[str]:
        return frozenset() if open_root and condition is root else overrides_of(condition)

    def places_in(place: _Place) -> Sequence[_Place]:
        condition = place.condition
        if not children_of(condition) or overrides(condition) - {"reset"}:
            return ()
        rule, own_timeline = _composite_rule_of(condition), timelines.setdefault(place.key(), len(timelines) + 1)
        sources, is_covered = rule.narrow(place.sources), place.is_under_users_reset or bool(overrides(condition))
        return [
            _Place(child, own_timeline if rule.restarts(index) else place.timeline, sources, is_covered)
            for index, child in enumerate(children_of(condition))
        ]

    def build(place: _Place, children: list[Node]) -> Node:
        condition = place.condition
        if children:
            node = Node(condition, place.sources, _composite_rule_of(condition), children)
            node.is_reset_by_plan = bool(overrides(condition)) and not place.is_under_users_reset
        elif id(condition) in placed:
            node = Node(fresh_copy(condition), place.sources)
        else:
            node = Node(condition, place.sources)
            node.is_reset_by_plan = not (place.is_under_users_reset and node.has_users_reset)
            placed.add(id(condition))
        nodes.append(node)
        return node

    fold(_Place(root), places_in, build, _Place.key)
    return nodes


def _composite_rule_of(composite: Any) -> Rule:
    """Give the composite itself, or for AutoGen's Or or And, one of ours to stand for it."""
    if not isinstance(composite, Branch) and operator_of(composite):
        ours = PROVIDERS[f"stopwhen.base.{type(composite).__name__}"]
        composite = ours.__new__(ours)
    rule: Rule = composite
    return rule
