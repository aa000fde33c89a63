import stopwhen as sw
import stopwhen.integrations  # which gives runs their view of HTTP
from stopwhen._run._driven import DrivenRun
from stopwhen._run._state import Role
from stopwhen._run._streams import add_chunk


class NoKeys(sw.TerminationCondition):
    def check_chunk(self, chunk):
        return "A key" if "sk-1" in chunk.recent else None


async def test_a_guard_gets_a_whole_reply_after_a_stream_that_was_no_response():
    run = DrivenRun(NoKeys())
    await run.start()
    with run.model_call(Role.NESTED) as subagents:
        add_chunk(run, subagents.call, "Harmless.")
    with run.model_call(Role.OWN) as own:
        await run.add_response("It is sk-1.", call=own.call)
    await run.close()
    assert run.last_stop.reason == "A key"
