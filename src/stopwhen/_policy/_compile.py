"""Turn a tree of conditions into the nodes of a plan."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from .._compat import AnyCondition
from ._adapter import is_opaque, leaf_for
from ._copy import fresh_copy
from ._fold import fold
from ._hooks import CompositeHooks
from ._nodes import Node, Quorum
from ._record import operands_of, operator_of


class _Place(NamedTuple):
    """A condition, and what it is shown there: from when on, and from whom."""

    condition: AnyCondition
    timeline: int = 0
    sources: frozenset[str] | None = None
    under_own_reset: bool = False

    def key(self) -> Hashable:
        return id(self.condition), self.timeline, self.sources


def compile_tree(root: AnyCondition, *, open_root: bool = False) -> list[Node]:
    """The nodes, children first.

    An instance that is shown the same in two branches gets one node. Where it is shown different things, as under two
    `only_from`, each further place gets a copy. `open_root` looks inside a root composite even if it has overrides.
    """
    nodes: list[Node] = []
    timelines: dict[Hashable, int] = {}
    placed: set[int] = set()

    def has_own_reset(composite: Any) -> bool:
        return "reset" in composite._stopwhen_overrides and not (open_root and composite is root)

    def places_in(place: _Place) -> Sequence[_Place]:
        condition, timeline, sources, covered = place
        if not isinstance(condition, CompositeHooks):
            return [_Place(child, timeline, sources, covered) for child in operands_of(condition)]
        if is_opaque(condition) and not (open_root and condition is root):
            return ()
        covered = covered or has_own_reset(condition)
        admitted = condition._stopwhen_sources()
        if admitted is not None:
            sources = admitted if sources is None else admitted & sources
        own = timelines.setdefault(place.key(), len(timelines) + 1)
        return [
            _Place(child, own if condition._stopwhen_has_own_timeline(index) else timeline, sources, covered)
            for index, child in enumerate(condition._conditions)
        ]

    def build(place: _Place, children: list[Node]) -> Node:
        condition = place.condition
        node: Node
        if not children:
            node = leaf_for(fresh_copy(condition) if id(condition) in placed else condition, place.sources)
            if place.under_own_reset and node.has_custom_reset and node.condition is condition:
                node.is_reset_from_above, node.has_custom_reset = True, False
            placed.add(id(condition))
        elif isinstance(condition, CompositeHooks):
            node = condition._stopwhen_node(children)
            if has_own_reset(condition) and not place.under_own_reset:
                node.resetter, node.has_custom_reset = leaf_for(condition), True
        else:
            node = Quorum(condition, children, 1 if operator_of(condition) == "|" else len(children))
        nodes.append(node)
        return node

    fold(_Place(root), places_in, build, _Place.key)
    return nodes
