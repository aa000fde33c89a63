"""Whether a tool may start."""

from .._run._policy_run import _is_stock
from .._run._run import Run


async def may_start_tool(run: Run) -> bool:
    """False after a deadline, a button, a veto or a condition's error. A spend or count stop lets the tool run.

    It asks deadlines and buttons itself, since their alarm may be about to ring, and a synchronous run has none.
    """
    core = run._running()
    for leaf in core.plan.leaves:
        is_deadline_or_button = leaf.wants_empty_batches and not leaf.keeps_counting and _is_stock(leaf.condition)
        if not is_deadline_or_button or core.is_interrupted():
            continue
        if leaf.record is None or (core.stop is not None and leaf.condition in core.stop):
            await core._check_on_alarm(leaf)
    return not core.is_interrupted()
