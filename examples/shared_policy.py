"""The one policy that the framework examples share."""

from stopwhen import CostTermination, KeywordTermination, LoopTermination, TimeoutTermination

# With the `cost` extra, `prices` can be left out.
cost = CostTermination(0.50, "gpt-4o", prices={"gpt-4o": (2.5, 10)})
policy = KeywordTermination("DONE") | LoopTermination() | cost | TimeoutTermination(60)
