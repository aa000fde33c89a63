"""A hand-written loop around a chat completions API. The model is scripted, and calls one tool for ever."""

import asyncio
from itertools import count

from shared_policy import policy

from stopwhen import Interrupted, Run
from stopwhen.messages import FunctionCall, RequestUsage

call_ids = count()


async def create(model, messages):
    """Stands in for a POST to /v1/chat/completions."""
    call = {"id": f"call_{next(call_ids)}", "type": "function", "function": {"name": "order_status", "arguments": "{}"}}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": [call]}}
    usage = {"prompt_tokens": 60, "completion_tokens": 40, "total_tokens": 100}
    return {"model": model, "choices": [choice], "usage": usage}


async def order_status():
    return "No such order."


async def main():
    task = "Where is my order?"
    history = [{"role": "user", "content": task}]
    async with Run(policy, task) as run:
        while await run.may_continue():
            response = await run.call(create, model="gpt-4o", messages=history)
            message = response["choices"][0]["message"]
            history.append(message)
            calls = [FunctionCall(id=call["id"], **call["function"]) for call in message.get("tool_calls", [])]
            usage = RequestUsage(response["usage"]["prompt_tokens"], response["usage"]["completion_tokens"])
            await run.add_response(message.get("content"), tool_calls=calls, usage=usage, model=response["model"])
            if not calls:
                break
            for call in calls:
                try:
                    content, failed = await run.call(order_status), False
                except Interrupted:  # answer the call all the same, so that the conversation can go on
                    content, failed = "Interrupted.", True
                history.append({"role": "tool", "tool_call_id": call.id, "content": content})
                await run.add_tool_result(call.id, content, is_error=failed)
    print(run.last_stop)


if __name__ == "__main__":
    asyncio.run(main())
