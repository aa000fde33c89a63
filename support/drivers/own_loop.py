import inspect

from stopwhen import Interrupted, Run
from stopwhen.messages import FunctionCall, RequestUsage

from . import MODEL_NAME, TOKENS, Driver, Outcome, Request

NOT_RUN = "Error: not run."


class OwnLoop(Driver):
    modes = ("plain",)

    async def run(self, task, mode, after=None):
        texts, unanswered = [*(after.texts if after else []), task], set()
        async with Run(self.policy, task) as run:
            while await run.may_continue():
                reply = await run.call(self.model.reply, Request(task, list(texts), set(unanswered)))
                texts.append(reply.text)
                unanswered |= {call.id for call in reply.calls}
                calls = [FunctionCall(call.id, "{}", call.name) for call in reply.calls]
                await run.add_response(reply.text, tool_calls=calls, usage=RequestUsage(*TOKENS), model=MODEL_NAME)
                if not calls:
                    break
                for call in calls:
                    try:
                        content, failed = await run.call(self.use, call.name), False
                    except Interrupted as error:
                        content, failed = NOT_RUN if not error.started else f"Error: {error}", True
                    except OSError as error:
                        content, failed = f"Error: {error}", True
                    texts.append(content)
                    unanswered.remove(call.id)
                    await run.add_tool_result(call.id, content, is_error=failed)
        return Outcome(texts, unanswered)

    async def use(self, name):
        result = next(tool for tool in self.tools if tool.__name__ == name)()
        return await result if inspect.isawaitable(result) else result


DRIVERS = [OwnLoop]
