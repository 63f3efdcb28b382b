"""Turns a request's modalities into instructions and a tool, since the model has no switch for them."""

import re
from typing import Any

from omnibus.protocol.requests.chat import ChatRequest, Message, TextPart

IMAGE_TOOL_NAME = "t2i_model_generation"
_CODES_ARGUMENT = "discrete_image_token"
_IMAGE_FORMAT = (
    "<|discrete_image_start|><|vision_ratio_4:3|><|vision_token|><|visionaaaaa|><|visionbbbbb|>... "
    "<|visionzzzzz|><|vision_eol|><|vision_eof|><|discrete_image_end|>"
)
IMAGE_TOOL = {
    "type": "function",
    "function": {
        "name": IMAGE_TOOL_NAME,
        "description": "Makes an RGB image from its discrete tokens.",
        "parameters": {
            "type": "object",
            "required": [_CODES_ARGUMENT],
            "properties": {
                _CODES_ARGUMENT: {"type": "string", "description": f"Exactly in this form: {_IMAGE_FORMAT}"}
            },
        },
    },
}
IMAGE_TOOL_CALL = (
    f"<tool_call>{IMAGE_TOOL_NAME}\n<arg_key>{_CODES_ARGUMENT}</arg_key>\n<arg_value><|discrete_image_start|>"
)
IMAGE_SYSTEM_PROMPT = (
    f"You generate and transform images. For any image that is asked of you, you MUST call {IMAGE_TOOL_NAME}."
)
LANGUAGES = ("ko", "en")  # The instructions below are in this order.
_ANSWER_ALOUD = ("음성으로 대답해줘.", "Answer in speech.")
_READ_ALOUD = ("다음 텍스트를 음성으로 읽어줘.", "Read the following text aloud.")
_STYLE_LABEL = ("말투", "Manner")
# Speech has 25 units a second, and a slow speaker reads five bytes in that time.
_TOKENS_PER_BYTE, _SPARE_TOKENS = 6, 200


def add_modality_instructions(request: ChatRequest) -> ChatRequest:
    messages, modalities = list(request.messages), request.modalities or ["text"]
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    if "audio" in modalities and last_user is not None:
        text = messages[last_user].to_text_message()["content"]
        if not text.startswith(_READ_ALOUD):
            instruction = TextPart(text=_speech_instruction(_ANSWER_ALOUD, text, request.instructions))
            messages[last_user] = messages[last_user].model_copy(
                update={"content": [*messages[last_user].content, instruction]}
            )
    if "image" in modalities:
        system_content = messages.pop(0).content if messages[0].role in ("system", "developer") else []
        messages.insert(
            0, Message(role="system", content=[*system_content, TextPart(text=IMAGE_SYSTEM_PROMPT)])
        )
    # The reference implementation asks for speech and images without reasoning.
    template_kwargs = request.template_kwargs
    skip = template_kwargs.get(
        "skip_reasoning", not template_kwargs.get("enable_thinking", modalities == ["text"])
    )
    tools = [tool for tool in request.tools if tool["function"]["name"] != IMAGE_TOOL_NAME]
    changes = {"messages": messages, "tools": tools, "chat_template_kwargs": {"skip_reasoning": skip}}
    return request.model_copy(update=changes)


def read_aloud_fields(text: str, instructions: str | None) -> dict[str, Any]:
    message = {"role": "user", "content": f"{_speech_instruction(_READ_ALOUD, text, instructions)}\n{text}"}
    return {"messages": [message], "max_tokens": _TOKENS_PER_BYTE * len(text.encode()) + _SPARE_TOKENS}


def _speech_instruction(translations: tuple[str, str], text: str, instructions: str | None) -> str:
    language = bool(re.search("[a-zA-Z]", text) and not re.search("[가-힣]", text))
    return translations[language] + (f" {_STYLE_LABEL[language]}: {instructions}" if instructions else "")
