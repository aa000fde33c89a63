"""A LangChain agent. The model is scripted, and calls one tool for ever."""

from itertools import count

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from shared_policy import policy

from stopwhen import RunHandle
from stopwhen.integrations.langchain import TerminationMiddleware


class ScriptedModel(GenericFakeChatModel):
    """Stands in for "openai:gpt-4o"."""

    def bind_tools(self, tools, **options):
        return self


def replies():
    for number in count():
        yield AIMessage(
            "",
            tool_calls=[{"id": f"call_{number}", "name": "order_status", "args": {}}],
            usage_metadata={"input_tokens": 60, "output_tokens": 40, "total_tokens": 100},
            response_metadata={"model_name": "gpt-4o"},
        )


def order_status() -> str:
    """Look up the order."""
    return "No such order."


def main():
    agent = create_agent(ScriptedModel(messages=replies()), [order_status], middleware=[TerminationMiddleware(policy)])
    with RunHandle() as handle:
        agent.invoke({"messages": [{"role": "user", "content": "Where is my order?"}]})
    print(handle.last_stop)


if __name__ == "__main__":
    main()
