"""The private parts of the OpenAI Agents SDK that we use."""

import pytest

import stopwhen as sw
from support import NOTHING_MAY_SKIP

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agents")

import agents

from stopwhen.integrations.openai_agents import TerminationRunner, _internals

NAMES = """
    QueueCompleteSentinel _agent_instance _auto_previous_response_id
    _context _conversation_id _current_agent _current_step _current_turn _event_queue _generated_items
    _input_guardrails_task _last_agent _last_processed_response _mark_error_to_drain_stream_events _max_turns
    _model_input_items _model_responses _pending_session_write _persist_stream_input_if_needed _previous_response_id
    _reasoning_item_id_policy _replay_from_model_input_items _resolve_agent_tool_run_config _session_items _state
    _stored_exception _tool_invocations _tool_use_tracker_snapshot resolve_interrupted_turn run_single_turn
    run_single_input_guardrail run_single_output_guardrail
    generated_items hooks run_state server_conversation_tracker new_step_items pre_step_items
    auto_previous_response_id conversation_id previous_response_id
    _terminal_usage get_response_with_retry stream_response_with_retry
    ApplyPatchAction CustomToolAction LocalShellAction ShellAction _FunctionToolBatchExecutor _execute_single_tool_body
    _append_mcp_callback_results check_for_final_output_from_tools execute_handoffs resolve_approval_status
    get_model_settings maybe_filter_model_input model_settings_with_prompt_cache_key _execute_tool_output_guardrails
    execute_tools_and_side_effects NextStepInterruption NextStepRunAgain next_step _terminal_unrecoverable
    _apply_post_write_compaction save_result_to_session
"""


def test_the_private_names():
    assert {name for names in _internals.PRIVATE_NAMES.values() for name in names.split()} == set(NAMES.split())


def test_a_version_that_lacks_one_says_so(monkeypatch):
    monkeypatch.delattr(agents.run, "run_single_turn")
    with pytest.raises(RuntimeError, match=r"has no agents\.run\.run_single_turn.*'openai-agents==0\.28\.\*'"):
        TerminationRunner(sw.MaxMessageTermination(2))
