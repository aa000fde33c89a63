"""A policy in a LangChain agent, or on the edges of a LangGraph graph."""

from .._extras import requires

with requires("langchain", "'langchain>=1.4,<2'"):
    from ._edge import unless_stopped
    from ._middleware import TerminationMiddleware

__all__ = ["TerminationMiddleware", "unless_stopped"]
