"""Serves /open-webui/v1, a base URL for Open WebUI. It has /v1's routes, with three of them adapted."""

from litestar import Router, get, post
from litestar.types import ASGIApp

from omnibus.protocol.kinds import CHAT, THINKER
from omnibus_gateway.dispatch.calls import Workers
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher
from omnibus_gateway.realtime.session import realtime
from omnibus_gateway.routes.chat import MAX_BODY_BYTES, ChatBody, complete_chat
from omnibus_gateway.routes.images import create_images
from omnibus_gateway.routes.models import ModelList, list_speech_models
from omnibus_gateway.routes.speech import create_speech
from omnibus_gateway.routes.transcriptions import create_transcription

PREFIX = "/open-webui"


@get("/v1/models")
async def list_chat_models(catalog: Catalog) -> ModelList:
    """Open WebUI offers every listed model for chat."""
    return ModelList.from_cards(CHAT.filter_cards(await catalog.discover()))


@get("/v1/audio/voices")
async def list_voice_objects(workers: Workers) -> dict[str, list[dict[str, str]]]:
    names = (await workers.call_voices("list"))["voices"]
    return {"voices": [{"id": name, "name": name} for name in names]}


@post("/v1/chat/completions", status_code=200, request_max_body_size=MAX_BODY_BYTES)
async def create_text_completion(data: ChatBody, catalog: Catalog, dispatcher: SpeechDispatcher) -> ASGIApp:
    # Open WebUI would print the base64 of a pipeline that speaks by default.
    data.modalities = data.modalities or ["text"]
    # It offers its built-in tools with every message, so a model that has none could never answer.
    if data.tools and data.tool_choice == "auto" and await _lacks_tools(catalog, data.model):
        data.tools = []
    return await complete_chat(data, catalog, dispatcher)


async def _lacks_tools(catalog: Catalog, name: str) -> bool:
    card = await catalog.find_card(CHAT, await catalog.resolve_model(CHAT, name))
    thinker = card and await catalog.find_card(THINKER, card.capabilities.get("thinker", card.name))
    return thinker is not None and thinker.capabilities.get("tools") is False


open_webui = Router(
    PREFIX,
    route_handlers=[
        list_chat_models,
        list_voice_objects,
        create_text_completion,
        list_speech_models,
        create_speech,
        create_transcription,
        create_images,
        realtime,
    ],
    include_in_schema=False,
)
