"""Carries out one run under a policy. Start with `_state.py`, then `_live_run.py`; docs/design.md has the route."""
