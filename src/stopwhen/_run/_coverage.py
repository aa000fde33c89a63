"""Say which limits of a policy cannot act in mid-turn, though their names suggest it."""

from .._compat import AnyCondition, autogen_name
from .._policy._compile import compile_tree
from .._policy._composite import Composite
from .._warn import warn

_EXPECTED_IN_MID_TURN = {"TimeoutTermination", "ExternalTermination", "TokenUsageTermination"}


def warn_of_late_limits(policy: AnyCondition) -> None:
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
