"""A reply in the format of each API. Each renderer gives (the plain body, the events of a stream)."""

import base64
import binascii
import json
import struct
from urllib.parse import unquote

_SOURCE = "https://example.com/found"


def rendered(request, reply, edit=lambda sent: sent):
    """A reply as (the plain body, the bytes of each event of a stream)."""
    in_path = unquote(request.path).rpartition("/model" if "/model/" in request.path else "/models")[2]
    model = reply.model or request.body.get("model") or in_path.split("/")[1].removesuffix(":generateContent")
    body, events = _RENDERERS[request.api](reply, request.number, model.removesuffix(":streamGenerateContent"))
    body, events = edit(body), [event if event == "[DONE]" else edit(event) for event in events]
    if request.api == "chat":
        asked = (request.body.get("stream_options") or {}).get("include_usage")
        events = [event for event in events if asked or "usage" not in event]
        events = [
            event if event == "[DONE]" or not asked else {**event, "usage": event.get("usage")} for event in events
        ]
    if request.api == "bedrock":
        return body, [_aws_frame(*item) for event in events for item in event.items()]
    if "/model/" in request.path:
        return body, [_aws_frame("chunk", {"bytes": base64.b64encode(json.dumps(e).encode()).decode()}) for e in events]
    frames = [_frame(event).encode() for event in events]
    return body, [frame.replace(b"\n", b"\r\n") for frame in frames] if request.api == "gemini" else frames


def events_of(reply, api):
    """What a stream of this reply sends, for choosing `hang_after`."""
    return _RENDERERS[api](reply, 0, "model")[1]


def _halves(whole):
    return getattr(whole, "pieces", None) or (whole[: len(whole) // 2], whole[len(whole) // 2 :])


def _arguments(block):
    """A call's `arguments` stand in for the JSON of its input, wherever that is sent as text."""
    return block.get("arguments") or json.dumps(block["input"])


def _usage(reply, input_name, output_name):
    if reply.usage is None:
        return None
    return {input_name: reply.usage[0], output_name: reply.usage[1], "total_tokens": sum(n or 0 for n in reply.usage)}


def _anthropic(reply, number, model):
    parts = []  # (the whole block, what its start event leaves empty, its deltas)
    for index, block in enumerate(reply.blocks):
        kind, tag = block["kind"], f"{number}_{index}"
        if kind == "text":
            deltas = [{"type": "text_delta", "text": half} for half in _halves(block["text"])]
            parts.append(({"type": "text", "text": block["text"]}, {"text": ""}, deltas))
        elif kind == "think":
            deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(block["text"])]
            deltas.append({"type": "signature_delta", "signature": f"signed_{tag}"})
            whole = {"type": "thinking", "thinking": block["text"], "signature": f"signed_{tag}"}
            parts.append((whole, {"thinking": "", "signature": ""}, deltas))
        else:
            halves = ("", *_halves(_arguments(block)))
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves]
            whole = {"type": "tool_use", "id": f"toolu_{tag}", "name": block.get("name"), "input": block["input"]}
            if kind == "search":
                whole.update(type="server_tool_use", id=f"srvtoolu_{tag}", name="web_search")
            parts.append((whole, {"input": {}}, deltas))
            if kind == "search":
                hit = {"type": "web_search_result", "url": _SOURCE, "title": "Found", "encrypted_content": "sealed"}
                parts.append(({"type": "web_search_tool_result", "tool_use_id": whole["id"], "content": [hit]}, {}, []))
    usage = reply.usage and {"input_tokens": reply.usage[0], "output_tokens": reply.usage[1]}
    reason = "tool_use" if any(block["kind"] == "call" for block in reply.blocks) else "end_turn"
    ending = {"stop_reason": "max_tokens" if reply.is_at_limit else reason, "stop_sequence": None}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model}
    opening = {**message, "content": [], "stop_reason": None, "usage": usage and {**usage, "output_tokens": 1}}
    events = [{"type": "message_start", "message": opening}]
    for index, (whole, empty, deltas) in enumerate(parts):
        events.append({"type": "content_block_start", "index": index, "content_block": {**whole, **empty}})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}]
    return {**message, **ending, "content": [part[0] for part in parts], "usage": usage}, events


def _responses(reply, number, model):
    output, events = [], []
    for index, block in enumerate(reply.blocks):
        kind, tag, words = block["kind"], f"{number}_{index}", block.get("text")
        if kind == "text":
            part, at = {"type": "output_text", "text": words, "annotations": []}, {"content_index": 0, "logprobs": []}
            item = {"type": "message", "id": f"msg_{tag}", "role": "assistant", "content": [part]}
            empty = {"content": []}
            steps = [("content_part.added", {**at, "part": {**part, "text": ""}})]
            steps += [("output_text.delta", {**at, "delta": half}) for half in _halves(words)]
            steps += [("output_text.done", {**at, "text": words}), ("content_part.done", {**at, "part": part})]
        elif kind == "think":
            part, at = {"type": "summary_text", "text": words}, {"summary_index": 0}
            item = {"type": "reasoning", "id": f"rs_{tag}", "summary": [part], "encrypted_content": f"sealed_{tag}"}
            empty = {"summary": [], "encrypted_content": None}
            steps = [("reasoning_summary_part.added", {**at, "part": {**part, "text": ""}})]
            steps += [("reasoning_summary_text.delta", {**at, "delta": half}) for half in _halves(words)]
            steps.append(("reasoning_summary_text.done", {**at, "text": words}))
            steps.append(("reasoning_summary_part.done", {**at, "part": part}))
        elif kind == "call":
            named = {"name": block["name"], "arguments": _arguments(block)}
            item = {"type": "function_call", "id": f"fc_{tag}", "call_id": f"call_{tag}", **named}
            empty = {"arguments": ""}
            steps = [("function_call_arguments.delta", {"delta": half}) for half in _halves(named["arguments"])]
            steps.append(("function_call_arguments.done", named))
        else:
            item = {"type": "web_search_call", "id": f"ws_{tag}", "action": {"type": "search", **block["input"]}}
            empty = {"action": {"type": "search"}}
            steps = [(f"web_search_call.{stage}", {}) for stage in ("in_progress", "searching", "completed")]
        output.append({**item, "status": "completed"})
        steps.insert(0, ("output_item.added", {"item": {**item, **empty, "status": "in_progress"}}))
        steps.append(("output_item.done", {"item": output[-1]}))
        where = {"output_index": index, "item_id": item["id"]}
        events += [{"type": f"response.{name}", **where, **fields} for name, fields in steps]
    usage = _usage(reply, "input_tokens", "output_tokens")
    if usage:
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
    body = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": model, "status": "completed"}
    body.update(output=output, usage=usage, tools=[], tool_choice="auto", parallel_tool_calls=True)
    opening = {"type": "response.created", "response": {**body, "status": "in_progress", "output": [], "usage": None}}
    if reply.is_at_limit:
        body.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
    events = [opening, *events, {"type": f"response.{body['status']}", "response": body}]
    return body, [{**event, "sequence_number": index} for index, event in enumerate(events)]


def _chat(reply, number, model):
    words, calls, deltas = "", [], [{"role": "assistant", "content": ""}]
    for index, block in enumerate(reply.blocks):
        if block["kind"] == "text":
            words += block["text"]
            deltas += [{"content": half} for half in _halves(block["text"])]
        elif block["kind"] == "call":
            head, arguments = {"id": f"call_{number}_{index}", "type": "function"}, _arguments(block)
            pieces = [{**head, "function": {"name": block["name"], "arguments": ""}}]
            pieces += [{"function": {"arguments": half}} for half in _halves(arguments)]
            deltas += [{"tool_calls": [{"index": len(calls), **piece}]} for piece in pieces]
            calls.append({**head, "function": {"name": block["name"], "arguments": arguments}})
    finish, usage = "tool_calls" if calls else "stop", _usage(reply, "prompt_tokens", "completion_tokens")
    finish = "length" if reply.is_at_limit else finish
    envelope = {"id": f"reply_{number}", "created": 1, "model": model, "object": "chat.completion.chunk"}
    events = [{**envelope, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append({**envelope, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    events += [{**envelope, "choices": [], "usage": usage}, "[DONE]"]
    message = {"role": "assistant", "content": words or None, **({"tool_calls": calls} if calls else {})}
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    return {**envelope, "object": "chat.completion", "choices": choices, "usage": usage}, events


def _gemini(reply, number, model):
    """Its tool calls have no ids."""
    whole, pieces = [], []
    for block in reply.blocks:
        if block["kind"] == "call":
            whole.append({"functionCall": {"name": block["name"], "args": block["input"]}})
            pieces.append(whole[-1])
        elif block["kind"] != "search":
            mark = {"thought": True} if block["kind"] == "think" else {}
            whole.append({"text": block["text"], **mark})
            pieces += [{"text": half, **mark} for half in _halves(block["text"])]

    def event(parts, is_last):
        ending = {"finishReason": "MAX_TOKENS" if reply.is_at_limit else "STOP"} if is_last else {}
        candidate = {"content": {"role": "model", "parts": parts}, **ending}
        sent = {"candidates": [candidate], "modelVersion": model, "responseId": f"reply_{number}"}
        if reply.usage:
            output = reply.usage[1] * is_last
            counts = {"promptTokenCount": reply.usage[0], "totalTokenCount": reply.usage[0] + output}
            sent["usageMetadata"] = counts | ({"candidatesTokenCount": output} if is_last else {})
        return sent

    return event(whole, True), [event([piece], piece is pieces[-1]) for piece in pieces]


def _bedrock(reply, number, model):
    content, events = [], [{"messageStart": {"role": "assistant"}}]
    for index, block in enumerate(block for block in reply.blocks if block["kind"] != "search"):
        at = {"contentBlockIndex": index}
        if block["kind"] == "call":
            head = {"toolUseId": f"tooluse_{number}_{index}", "name": block["name"]}
            content.append({"toolUse": {**head, "input": block["input"]}})
            events.append({"contentBlockStart": {**at, "start": {"toolUse": head}}})
            deltas = [{"toolUse": {"input": half}} for half in _halves(_arguments(block))]
        elif block["kind"] == "think":
            content.append({"reasoningContent": {"reasoningText": {"text": block["text"], "signature": "signed"}}})
            deltas = [{"reasoningContent": {"text": half}} for half in _halves(block["text"])]
        else:
            content.append({"text": block["text"]})
            deltas = [{"text": half} for half in _halves(block["text"])]
        events += [*({"contentBlockDelta": {**at, "delta": delta}} for delta in deltas), {"contentBlockStop": at}]
    ending = {"stopReason": "tool_use" if any("toolUse" in block for block in content) else "end_turn"}
    ending = {"stopReason": "max_tokens"} if reply.is_at_limit else ending
    counts = {"metrics": {"latencyMs": 1}}
    if reply.usage:
        counts["usage"] = {
            "inputTokens": reply.usage[0],
            "outputTokens": reply.usage[1],
            "totalTokens": sum(reply.usage),
        }
    events += [{"messageStop": ending}, {"metadata": counts}]
    return {"output": {"message": {"role": "assistant", "content": content}}, **ending, **counts}, events


def _frame(event):
    if event == "[DONE]":
        return "data: [DONE]\n\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"


def _aws_frame(kind, payload):
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        struct.pack(f"!B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    frame = struct.pack("!II", len(headers) + len(body) + 16, len(headers))
    frame += struct.pack("!I", binascii.crc32(frame)) + headers + body
    return frame + struct.pack("!I", binascii.crc32(frame))


_RENDERERS = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "gemini": _gemini, "bedrock": _bedrock}
