"""Fail if a program that follows the docs of the given release could break. Usage: check_api.py COMMIT

A break that users gain from is allowed once CHANGELOG.md names it, as `name` or `Class.name`.
"""

import re
import subprocess
import sys
from pathlib import Path

import griffe

release = sys.argv[1]


def documented_words():
    """Give the words in the release's code spans and examples."""
    pages = ["README.md", "docs", ":!docs/design.md", ":!docs/benchmarks.md"]
    text = subprocess.check_output(["git", "grep", "-h", "", release, "--", *pages], text=True)
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, flags=re.DOTALL))))


def class_names(bases):
    return {str(base).rpartition(".")[2] for base in bases}


def breaks_a_program(change):
    owners = [change.obj, change.obj.parent] if change.obj.parent.is_class else [change.obj]
    if not all(owner.name in documented or owner.name == "__init__" for owner in owners):
        return False
    if change.kind is griffe.BreakageKind.CLASS_REMOVED_BASE:  # a base may move, and a private one may go
        kept = class_names(base for kind in (change.obj, *change.obj.mro()) for base in kind.bases)
        return not class_names(change.old_value) & documented <= kept
    is_announced = f"`{'.'.join(owner.name for owner in reversed(owners))}`" in changelog
    return not is_announced and change.kind is not griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE


documented, changelog = documented_words(), Path("CHANGELOG.md").read_text(encoding="utf-8")
released = griffe.load_git("stopwhen", ref=release, search_paths=["src"], resolve_aliases=True)
current = griffe.load("stopwhen", search_paths=["src"], resolve_aliases=True)
breaks = list(filter(breaks_a_program, griffe.find_breaking_changes(released, current)))
for change in breaks:
    print(change.explain())
print(f"{len(breaks)} breaking changes since {release}")
sys.exit(bool(breaks))
