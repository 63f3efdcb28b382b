"""The model has no switch for speech or pictures, so a request's modalities become words and a tool."""

import re
from typing import Any

from omnibus.protocol.requests.chat import ChatRequest, Message, TextPart

PAINT = "t2i_model_generation"
_CODES = "discrete_image_token"
_LAYOUT = (
    "<|discrete_image_start|><|vision_ratio_4:3|><|vision_token|><|visionaaaaa|><|visionbbbbb|>... "
    "<|visionzzzzz|><|vision_eol|><|vision_eof|><|discrete_image_end|>"
)
PAINT_TOOL = {
    "type": "function",
    "function": {
        "name": PAINT,
        "description": "Makes an RGB image from its discrete tokens.",
        "parameters": {
            "type": "object",
            "required": [_CODES],
            "properties": {_CODES: {"type": "string", "description": f"Exactly in this form: {_LAYOUT}"}},
        },
    },
}
PAINT_CALL = f"<tool_call>{PAINT}\n<arg_key>{_CODES}</arg_key>\n<arg_value><|discrete_image_start|>"
_PAINTER = f"You generate and transform images. For any image that is asked of you, you MUST call {PAINT}."
LANGUAGES = ("ko", "en")  # as the words below are
_ANSWER_ALOUD = ("음성으로 대답해줘.", "Answer in speech.")
_READ_ALOUD = ("다음 텍스트를 음성으로 읽어줘.", "Read the following text aloud.")
_MANNER = ("말투", "Manner")
# Speech has 25 units a second, and a slow speaker reads five bytes in that time.
_TOKENS_A_BYTE, _SPARE_TOKENS = 6, 200


def asking_for_outputs(request: ChatRequest) -> ChatRequest:
    messages, outputs = list(request.messages), request.modalities or ["text"]
    asked = max((at for at, message in enumerate(messages) if message.role == "user"), default=None)
    if "audio" in outputs and asked is not None:
        text = messages[asked].as_text()["content"]
        if not text.startswith(_READ_ALOUD):
            wish = TextPart(text=_wish(_ANSWER_ALOUD, text, request.instructions))
            messages[asked] = messages[asked].model_copy(update={"content": [*messages[asked].content, wish]})
    if "image" in outputs:
        own = messages.pop(0).content if messages[0].role in ("system", "developer") else []
        messages.insert(0, Message(role="system", content=[*own, TextPart(text=_PAINTER)]))
    # The makers ask for speech and pictures without reasoning.
    given = request.chat_template_kwargs
    skip = given.get("skip_reasoning", not given.get("enable_thinking", outputs == ["text"]))
    tools = [tool for tool in request.tools if tool["function"]["name"] != PAINT]
    changes = {"messages": messages, "tools": tools, "chat_template_kwargs": {"skip_reasoning": skip}}
    return request.model_copy(update=changes)


def reading(text: str, instructions: str | None) -> dict[str, Any]:
    message = {"role": "user", "content": f"{_wish(_READ_ALOUD, text, instructions)}\n{text}"}
    return {"messages": [message], "max_tokens": _TOKENS_A_BYTE * len(text.encode()) + _SPARE_TOKENS}


def _wish(words: tuple[str, str], text: str, instructions: str | None) -> str:
    language = bool(re.search("[a-zA-Z]", text) and not re.search("[가-힣]", text))
    return words[language] + (f" {_MANNER[language]}: {instructions}" if instructions else "")
