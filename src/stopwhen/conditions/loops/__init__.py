"""`LoopTermination`, and the rules by which it finds a loop."""

from ._condition import LoopTermination

__all__ = ["LoopTermination"]
