"""The contract, the plan, records and configs, and the one adapter for users' subclasses."""
