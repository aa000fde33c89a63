"""One run under a policy. Start with `_state.py`, and then `_live_run.py`; docs/design.md has the route."""
