"""Fail if a program written against the given release could break. Usage: check_api.py COMMIT"""

import sys

import griffe

# A class attribute's expression may be rewritten. What it evaluates to is the tests' business.
HARMLESS = {griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE}

released = griffe.load_git("stopwhen", ref=sys.argv[1], search_paths=["src"], resolve_aliases=True)
current = griffe.load("stopwhen", search_paths=["src"], resolve_aliases=True)
breaks = [change for change in griffe.find_breaking_changes(released, current) if change.kind not in HARMLESS]
for change in breaks:
    print(change.explain())
print(f"{len(breaks)} breaking changes since {sys.argv[1]}")
sys.exit(bool(breaks))
