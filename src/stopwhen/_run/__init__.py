"""The life cycle of one run under a policy, whatever the framework."""
