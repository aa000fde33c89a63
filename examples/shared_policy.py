"""The one policy that the framework examples share."""

from stopwhen import CostTermination, KeywordTermination, LoopTermination, TimeoutTermination

policy = KeywordTermination("DONE") | LoopTermination() | CostTermination(0.50, "gpt-4o") | TimeoutTermination(60)
