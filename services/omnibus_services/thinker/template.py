"""A chat as the tokens that its model was trained on."""

import json
import re
from typing import Any

from jinja2 import TemplateError

from omnibus.errors import SetupError, invalid_field, unsupported_field
from omnibus.protocol.requests.chat import AudioPart, ChatRequest, ContentPart, Message, TextPart
from omnibus_services.engine.loading.tokenizer import unwrap_tokenizer

_WORD_JOINER = "\u2060"  # which has no width


class ChatTemplate:
    def __init__(self, tokenizer: Any, control: str | None = None) -> None:
        """`control` is a pattern for the tokens that no caller may write; else they are the special ones."""
        if not tokenizer.chat_template:
            raise SetupError(
                f"{tokenizer.name_or_path} has no chat template. Serve its instruction-tuned version."
            )
        self._tokenizer = tokenizer
        self._encoder = unwrap_tokenizer(tokenizer)
        source = str(tokenizer.chat_template)
        self.has_tools = "tools" in source and "<tool_call>" in source
        self.has_reasoning = "</think>" in source
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile(control or "|".join(map(re.escape, special)) or "(?!)")

    def render(self, request: ChatRequest, *own_tools: dict[str, Any]) -> str:
        """`own_tools` are the model's, so their descriptions may hold its tokens."""
        tools = request.tools if request.tool_choice != "none" else None
        if not self.has_tools:
            problem = "This model's template has no tools in Qwen's form. Leave them out, or use another."
            if tools:
                raise unsupported_field("tools", problem)
            if any(message.tool_calls or message.role == "tool" for message in request.messages):
                raise unsupported_field("messages", problem)
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                self._as_text(list(map(_for_template, request.messages))),
                tools=[*self._as_text(tools or []), *own_tools] or None,
                add_generation_prompt=True,
                tokenize=False,
                **request.chat_template_kwargs,
            )
        except (TemplateError, TypeError) as error:
            raise invalid_field("messages", f"The model's chat template refuses them: {error}") from None
        return rendered

    def tokens(self, rendered: str) -> list[int]:
        """Unlike `encode`, a batch lets the other threads run meanwhile."""
        (encoding,) = self._encoder.encode_batch_fast([rendered], add_special_tokens=False)
        return list(encoding.ids)

    def _as_text(self, value: Any) -> Any:
        """A caller who writes a control token's name gets those letters, and cannot end a turn with it."""
        match value:
            case str():
                return self._special.sub(lambda name: name[0][0] + _WORD_JOINER + name[0][1:], value)
            case list():
                return list(map(self._as_text, value))
            case dict():
                return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return value


def _for_template(message: Message) -> dict[str, Any]:
    fields = message.as_text()
    if message.role == "user" and not all(isinstance(part, TextPart) for part in message.content):
        fields["content"] = list(map(_placeholder, message.content))
    for call in fields.get("tool_calls", ()):  # templates write the arguments as JSON themselves
        try:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        except (ValueError, RecursionError):
            raise invalid_field("messages", "A tool call's `arguments` must be JSON.") from None
    return fields


def _placeholder(part: ContentPart) -> dict[str, Any]:
    if isinstance(part, TextPart):
        return part.model_dump()
    return (
        {"type": "input_audio"}
        if isinstance(part, AudioPart)
        else {"type": "image_url", "image_url": {"url": ""}}
    )
