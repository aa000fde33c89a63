import pytest

import stopwhen as sw
from support import NOTHING_MAY_SKIP

if not NOTHING_MAY_SKIP:
    pytest.importorskip("pydantic_ai")

from stopwhen.integrations.pydantic_ai import TerminationCapability, _internals


def test_these_are_all():
    assert _internals.PRIVATE_NAMES == {
        "pydantic_ai:RunContext": "_appended_messages _output_submitter",
        "pydantic_ai._appended_messages:AppendedMessages": "append replace",
        "pydantic_ai._agent_graph:_GraphOutputSubmitter": "deps",
        "pydantic_ai._agent_graph:GraphAgentDeps": "get_instructions output_schema output_validators",
        "pydantic_ai._output:OutputValidator": "validate",
        "pydantic_ai._output:OutputSchema": "allows_none text_processor",
        "pydantic_ai._output": "TextOutputProcessor",
        "pydantic_ai:ModelRequestNode": "_attempt_stream",
        "pydantic_ai.capabilities:AbstractCapability": "_has_prepare_model_request",
        "pydantic_ai._run_context": "get_current_run_context",
        "pydantic_ai._utils": "_abandon_on_cancel",
    }


@pytest.mark.parametrize("missing", ["AppendedMessages", "AppendedMessages.append"])
def test_a_version_that_lacks_one_is_named(missing, monkeypatch):
    monkeypatch.delattr(f"pydantic_ai._appended_messages.{missing}")
    with pytest.raises(RuntimeError, match=r"pydantic-ai-slim \S+ has no \S*AppendedMessages.append.*pip install"):
        TerminationCapability(sw.MaxMessageTermination(2))
