"""What a condition is, and how conditions combine. Start with `_condition.py`; docs/design.md has the route."""
