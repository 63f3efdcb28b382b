"""Renders a chat with its model's chat template, and tokenizes it."""

import re
from typing import Any

from jinja2 import TemplateError

from omnibus.errors import OmnibusError, SetupError, invalid_field, unsupported_field
from omnibus.protocol.json_values import load_json, strings_in
from omnibus.protocol.requests.chat import AudioPart, ChatRequest, ContentPart, Message, TextPart
from omnibus_services.engine.loading.tokenizer import unwrap_tokenizer

_WORD_JOINER = "\u2060"  # This character is invisible.


class ChatTemplate:
    def __init__(self, tokenizer: Any, control_token_pattern: str | None = None) -> None:
        """The pattern matches the tokens that a caller may not write, by default the special tokens."""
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
        self._control_tokens = re.compile(
            control_token_pattern or "|".join(map(re.escape, special)) or "(?!)"
        )

    def render(self, request: ChatRequest, *builtin_tools: dict[str, Any]) -> str:
        """Render the prompt. `builtin_tools` are the model's own, so their control tokens are not escaped."""
        tools = request.tools if request.tool_choice != "none" else None
        if not self.has_tools:
            problem = "This model's template has no tools in Qwen's form. Leave them out, or use another."
            if tools:
                raise unsupported_field("tools", problem)
            if any(message.tool_calls or message.role == "tool" for message in request.messages):
                raise unsupported_field("messages", problem)
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                self._escape(list(map(_template_message, request.messages))),
                tools=[*self._escape(tools or []), *builtin_tools] or None,
                add_generation_prompt=True,
                tokenize=False,
                **request.template_kwargs,
            )
        except (TemplateError, TypeError) as error:
            raise invalid_field("messages", f"The model's chat template refuses them: {error}") from None
        return rendered

    def tokenize(self, rendered: str) -> list[int]:
        """Tokenize the text as a batch of one, since `encode` would hold the GIL."""
        (encoding,) = self._encoder.encode_batch_fast([rendered], add_special_tokens=False)
        return list(encoding.ids)

    def _escape(self, value: Any) -> Any:
        """Escape control tokens, so that a caller who writes one gets plain text and cannot end a turn."""
        match value:
            case str():
                return self._control_tokens.sub(lambda name: name[0][0] + _WORD_JOINER + name[0][1:], value)
            case list():
                return list(map(self._escape, value))
            case dict():
                return {self._escape(key): self._escape(item) for key, item in value.items()}
        return value


def prompt_texts(request: ChatRequest) -> list[str]:
    """Return the caller's texts that a prompt is made of."""
    texts = list(strings_in(request.tools if request.tool_choice != "none" else []))
    for message in request.messages:
        texts += [part.text for part in message.content if isinstance(part, TextPart)]
        for call in message.tool_calls or ():
            texts += [call.function.name, call.function.arguments]
    return texts


def _template_message(message: Message) -> dict[str, Any]:
    fields = message.to_text_message()
    if message.role == "user" and not all(isinstance(part, TextPart) for part in message.content):
        fields["content"] = list(map(_placeholder, message.content))
    # Templates serialize the arguments to JSON themselves.
    for call in fields.get("tool_calls", ()):
        try:
            call["function"]["arguments"] = load_json(call["function"]["arguments"] or "{}")
        except OmnibusError as error:
            raise invalid_field("messages", f"A tool call's `arguments` must be JSON. {error}") from None
    return fields


def _placeholder(part: ContentPart) -> dict[str, Any]:
    if isinstance(part, TextPart):
        return part.model_dump()
    return (
        {"type": "input_audio"}
        if isinstance(part, AudioPart)
        else {"type": "image_url", "image_url": {"url": ""}}
    )
