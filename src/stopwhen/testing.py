"""Replay past runs against a policy."""

from ._replay._replay import Replay, replay, replay_all

__all__ = ["replay", "replay_all", "Replay"]
