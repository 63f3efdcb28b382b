"""Serves POST /v1/audio/generate."""

from functools import partial
from typing import Literal

from litestar import post
from litestar.types import ASGIApp
from pydantic import Field

from omnibus import SoundRequest
from omnibus.encoders import SignalSpec
from omnibus.formats import FORMATS, get_audio_format
from omnibus.protocol.kinds import SOUND
from omnibus.protocol.requests.sound import SoundFields
from omnibus_gateway.dispatch.calls import AudioCall, Workers, choose_sample_rate
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.responses.audio import AUDIO_RESPONSES, send_chunked, send_events, send_whole
from omnibus_gateway.responses.reply import reply_with


class SoundBody(SoundFields):
    model: str = Field(default="", description="Absent: the default sound model.")
    response_format: str = Field(default="wav", json_schema_extra={"enum": [*FORMATS]})
    stream: bool | None = Field(
        default=None, description="`true`: server-sent events. `false`: a whole file."
    )
    stream_format: Literal["audio", "sse"] | None = Field(
        default=None,
        description="`audio`: the file's bytes as they are made. `sse`: events, with progress.",
    )


@post(
    "/v1/audio/generate",
    status_code=200,
    summary="Make a sound from its description",
    responses=AUDIO_RESPONSES,
)
async def create_sound(data: SoundBody, catalog: Catalog, workers: Workers) -> ASGIApp:
    audio_format = get_audio_format(data.response_format)
    request = SoundRequest(**data.model_dump(), dtype="int16")
    request.sample_rate = choose_sample_rate(audio_format, data.sample_rate)
    call = AudioCall(SOUND, data.model, await catalog.resolve_model(SOUND, data.model), request, audio_format)
    stream_format = data.stream_format or ("sse" if data.stream else None)
    if data.stream is False or stream_format is None:
        return reply_with(partial(send_whole, workers, call))
    if stream_format == "audio":
        return reply_with(partial(send_chunked, workers, call))
    expected = None
    if card := await catalog.find_card(SOUND, call.model):
        rate = request.sample_rate or card.capabilities["sample_rate"]
        expected = SignalSpec(rate, card.capabilities["channels"]).encoded_as(audio_format)
    return reply_with(partial(send_events, workers, call, expected=expected))
