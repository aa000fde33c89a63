"""The rules by which `KeywordTermination` tells a verdict from a mention."""

from ._finder import VerdictFinder

__all__ = ["VerdictFinder"]
