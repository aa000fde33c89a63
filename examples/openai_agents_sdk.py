"""The shared policy in the OpenAI Agents SDK. The model is scripted, and calls one tool for ever."""

from agents import Agent, Usage, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, function_call
from shared_policy import policy

from stopwhen import RunHandle
from stopwhen.integrations.openai_agents import TerminationRunner


@function_tool
def order_status() -> str:
    """Look up the order."""
    return "No such order."


def main():
    set_tracing_disabled(True)
    model = ScriptedModel([function_call("order_status", {}, call_id=f"call_{n}")] for n in range(100))
    model.set_default_usage(Usage(requests=1, input_tokens=60, output_tokens=40, total_tokens=100))
    agent = Agent(name="assistant", model=model, tools=[order_status])

    with RunHandle() as handle:
        result = TerminationRunner(policy).run_sync(agent, "Where is my order?")
    print(handle.last_stop)
    print(f"{len(result.raw_responses)} model calls, {len(result.to_input_list())} items to go on from")


if __name__ == "__main__":
    main()
