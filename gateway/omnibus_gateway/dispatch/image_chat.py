"""Turns a chat into a request to an image model, which is how vLLM-Omni's clients ask for images."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from omnibus import ImageRequest, OmnibusError
from omnibus.errors import invalid_field, unsupported_field, validate_fields
from omnibus.protocol.cards import missing_workers
from omnibus.protocol.kinds import CHAT, IMAGE
from omnibus.protocol.requests.base import Request
from omnibus.protocol.requests.chat import merge_extra_body
from omnibus_gateway.dispatch.catalog import Catalog

_IMAGE_FIELDS = ("size", "width", "height", "num_inference_steps", "num_outputs_per_prompt")
# Where an image request's field has another name in a chat, an error must give that name.
_CHAT_NAMES = {"prompt": "messages", "n": "num_outputs_per_prompt"}

_Side = Annotated[int | None, Field(ge=1, lt=10**9)]


class _ChatFields(Request):
    """The fields of a chat that an image request lacks, or reads in another way."""

    width: _Side = None
    height: _Side = None
    n: int = 1
    num_outputs_per_prompt: Any = None
    true_cfg_scale: Any = Field(default=None, validation_alias=AliasChoices("true_cfg_scale", "cfg_scale"))
    modalities: list[Literal["text", "audio", "image"]] = ["image"]


async def find_image_model(catalog: Catalog, name: str, fields: dict[str, Any]) -> str | None:
    """Return the image model that a chat is meant for, or None if it is for a chat model."""
    with suppress(OmnibusError):  # The chat's own path reports this, after it has checked the fields.
        if name:
            model = await catalog.resolve_model(IMAGE if IMAGE.is_openai_name(name) else CHAT, name)
            if not await catalog.find_card(CHAT, model) and await catalog.find_card(IMAGE, model):
                return model
        elif await _means_default_image_model(catalog, merge_extra_body(fields)):
            return await catalog.resolve_model(IMAGE, "")
    return None


async def _means_default_image_model(catalog: Catalog, fields: dict[str, Any]) -> bool:
    chat_model = None
    with suppress(OmnibusError):  # The stack may have no chat model.
        chat_model = await catalog.resolve_model(CHAT, "")
    modalities = fields.get("modalities")
    if "image" in modalities if isinstance(modalities, list) else any(map(fields.get, _IMAGE_FIELDS)):
        # An omni model makes its own images.
        return not (chat_model and await catalog.find_card(IMAGE, chat_model))
    if chat_model:
        return False
    # A model that is down may be the stack's chat model, and its callers must not get an image.
    cards = await catalog.discover()
    expected = {*catalog.routing.expected, *(name for card in cards for name in card.stack.models)}
    return not missing_workers(expected, cards)


def build_image_request(messages: list[dict[str, Any]], fields: dict[str, Any]) -> ImageRequest:
    fields = merge_extra_body(fields)
    chat = validate_fields(_ChatFields, fields)
    if "image" not in chat.modalities or "audio" in chat.modalities:
        raise unsupported_field(
            "modalities", "This model makes only images. Leave this out, or name a chat model."
        )
    if chat.n != 1:
        raise unsupported_field("n", "A reply has one choice. For more images, set num_outputs_per_prompt.")
    if chat.width and chat.height:
        fields["size"] = f"{chat.width}x{chat.height}"
    elif (chat.width or chat.height) and not fields.get("size"):
        raise invalid_field("height" if chat.width else "width", "Give both `width` and `height`, or `size`.")
    texts = [text for message in messages if message.get("role") == "user" for text in _texts(message)]
    fields |= {
        "prompt": " ".join(texts).strip(),
        "n": chat.num_outputs_per_prompt,
        "true_cfg_scale": chat.true_cfg_scale,
    }
    try:
        return validate_fields(ImageRequest, fields)
    except OmnibusError as error:
        if name := _CHAT_NAMES.get(error.param or ""):
            raise invalid_field(name, error.message.partition(": ")[2]) from None
        raise


def _texts(message: dict[str, Any]) -> list[str]:
    content, texts = message.get("content"), []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise unsupported_field("messages", "This model takes only text, and does not edit images.")
    return texts
