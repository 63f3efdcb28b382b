"""Turns a conversation into a chat request's fields."""

from typing import Any

from omnibus_gateway.realtime.items import FunctionCall, FunctionOutput, Item, Part, has_role, parts_of
from omnibus_gateway.realtime.settings import Settings

# A chat has no form for these cases of a live conversation, so the thinker is told of them in words.
_NOTHING_YET = "Open the conversation."
_SILENCE = "(The user has said nothing.)"
_NO_OUTPUT = "(The call has not returned yet.)"
_LATE_OUTPUT = "(An earlier call of {name} has now returned: {output})"

_ChatMessage = dict[str, Any]


def thinker_fields(settings: Settings, items: list[Item]) -> dict[str, Any]:
    fields: dict[str, Any] = {"messages": _messages(settings.instructions, items)}
    if settings.max_output_tokens != "inf":
        fields["max_tokens"] = settings.max_output_tokens
    if settings.tools:
        functions = (tool.model_dump(exclude={"type"}, exclude_none=True) for tool in settings.tools)
        choice = settings.tool_choice
        fields |= {
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": choice
            if isinstance(choice, str)
            else {"type": "function", "function": {"name": choice.name}},
            "parallel_tool_calls": settings.parallel_tool_calls,
        }
    return fields


def _messages(instructions: str, items: list[Item]) -> list[_ChatMessage]:
    """Many templates and servers want roles that alternate, and each call's output right after it."""
    messages: list[_ChatMessage] = []
    names = {item.call_id: item.name for item in items if isinstance(item, FunctionCall)}
    outputs: dict[str, str] = {}  # These belong to the calls in the last message.

    def close_calls() -> None:
        messages.extend(
            {"role": "tool", "tool_call_id": call_id, "content": output}
            for call_id, output in outputs.items()
        )
        outputs.clear()

    def add(role: str, content: list[dict[str, Any]]) -> None:
        close_calls()
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        messages[-1]["content"] += content

    if instructions.strip():
        add("system", [_text(instructions)])
    for item in items:
        if isinstance(item, FunctionCall):
            if not outputs or {*outputs.values()} != {_NO_OUTPUT}:
                add("assistant", [])
            function = {"name": item.name, "arguments": item.arguments}
            messages[-1].setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
            outputs[item.call_id] = _NO_OUTPUT
        elif isinstance(item, FunctionOutput) and item.call_id in outputs:
            outputs[item.call_id] = item.output
        elif isinstance(item, FunctionOutput):
            name = names.get(item.call_id, "a tool")
            add("user", [_text(_LATE_OUTPUT.format(name=name, output=item.output))])
        elif content := [converted for part in parts_of([item]) if (converted := _convert(part))]:
            add(item.role, content)
        elif item is items[-1] and has_role(item, "user"):
            add("user", [_text(_SILENCE)])
    close_calls()
    if not messages:
        add("user", [_text(_NOTHING_YET)])
    return messages


def _convert(part: Part) -> dict[str, Any] | None:
    if part.file:
        return {"type": part.type, part.type: {"data": part.file}}
    return _text(part.text) if part.text and part.text.strip() else None


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
