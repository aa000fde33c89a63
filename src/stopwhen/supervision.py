"""Supervise an AutoGen team, so that its limits hold in the middle of a turn."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._compat import AUTOGEN_VERSION, CAN_SUPERVISE
from ._run._coverage import warn_of_late_limits, warn_of_unknown_names

if TYPE_CHECKING:
    from autogen_agentchat.base import Team

__all__ = ["supervise"]

if TYPE_CHECKING or CAN_SUPERVISE:
    from .integrations.autogen._team import SupervisedTeam, names_in

    __all__ += ["SupervisedTeam"]


def supervise(team: Team) -> SupervisedTeam:
    """Wrap an AutoGen team, so that its `termination_condition` can cut a turn and sees every token.

    The result is a `Team` that is run as before, and can run again after a stop. Its `last_stop` says why the latest
    run was stopped, and its `last_usage` what that run spent.

    Raises RuntimeError unless AutoGen AgentChat 0.7 is installed.
    """
    if not CAN_SUPERVISE:
        found = "it is not installed" if AUTOGEN_VERSION is None else f"version {AUTOGEN_VERSION} is installed"
        raise RuntimeError(
            f"supervise() needs AutoGen AgentChat 0.7, and {found}. Run: pip install 'autogen-agentchat>=0.7.1,<0.8'"
        )
    if isinstance(team, SupervisedTeam):
        return team
    supervised = SupervisedTeam(team)
    if supervised.policy is not None:
        warn_of_late_limits(supervised.policy)
        warn_of_unknown_names(supervised.policy, names_in(team))
    return supervised
