"""Fail if a program written against the given release could break. Usage: check_api.py COMMIT"""

import sys

import griffe


def names_of(bases):
    return {str(base).rpartition(".")[2] for base in bases}


def is_harmless(change):
    """An attribute's expression may be rewritten, and so may the hooks of `copy` and `pickle`. Tests cover both."""
    if change.kind is griffe.BreakageKind.CLASS_REMOVED_BASE:  # a base may move, and a private one may go
        kept = names_of(base for kind in (change.obj, *change.obj.mro()) for base in kind.bases)
        return names_of(change.old_value) & public <= kept
    return change.kind is griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE or change.obj.name == "__getstate__"


released = griffe.load_git("stopwhen", ref=sys.argv[1], search_paths=["src"], resolve_aliases=True)
current = griffe.load("stopwhen", search_paths=["src"], resolve_aliases=True)
public = {name for module in ("base", "conditions", "messages") for name in released[module].exports}
breaks = [change for change in griffe.find_breaking_changes(released, current) if not is_harmless(change)]
for change in breaks:
    print(change.explain())
print(f"{len(breaks)} breaking changes since {sys.argv[1]}")
sys.exit(bool(breaks))
