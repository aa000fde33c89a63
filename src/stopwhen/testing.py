"""Replay a past run against a policy."""

from ._run._replay import Replay, replay

__all__ = ["replay", "Replay"]
