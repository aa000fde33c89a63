"""Turn a tree of conditions into the nodes of a plan."""

from __future__ import annotations

from collections.abc import Sequence

from .._compat import AnyCondition
from . import _composite
from ._fold import fold
from ._nodes import Leaf, Node, Quorum
from ._record import operands_of, operator_of


def compile_tree(root: AnyCondition, *, open_root: bool = False) -> list[Node]:
    """The nodes, children first. An instance that sits in two branches gets one node.

    `open_root` is for a composite's own plan, which looks inside it even if it has overrides.
    """
    nodes: list[Node] = []

    def children_of(condition: AnyCondition) -> Sequence[AnyCondition]:
        if isinstance(condition, _composite.Composite):
            is_open = not condition._overridden or (open_root and condition is root)
            return condition._conditions if is_open else ()
        return operands_of(condition)

    def build(condition: AnyCondition, children: list[Node]) -> Node:
        node: Node
        if not children:
            node = Leaf(condition)
        elif isinstance(condition, _composite.Composite):
            node = condition._node(children)
        else:
            node = Quorum(condition, children, 1 if operator_of(condition) == "|" else len(children))
        nodes.append(node)
        return node

    fold(root, children_of, build)
    return nodes
