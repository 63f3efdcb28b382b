"""What every speech route shares: the fields, and the defaults of each kind of client."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from pydantic import Field

from omnibus import Client, SpeechRequest
from omnibus.errors import invalid_field
from omnibus.formats import FORMATS, format_named
from omnibus.protocol.kinds import SPEECH
from omnibus.protocol.requests.base import Request
from omnibus.protocol.requests.speech import SpeechFields
from omnibus.protocol.requests.voices import MAX_SAMPLE_BYTES, fold_name
from omnibus.voice_store import StoreUnavailableError, VoiceStore
from omnibus_gateway.dispatch.calls import AudioCall, Workers
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.media import MediaFetcher, inline_file
from omnibus_gateway.responses.audio import rate_for

OPENAI_PCM_RATE = 24_000
OPENAI_VOICES = {"alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"}
OPENAI_VOICES |= {"marin", "nova", "onyx", "sage", "shimmer", "verse"}


class _Reference(Request):
    audio_path: str
    text: str | None = None


class SpeechOrder(SpeechFields):
    ref_audio: str | list[str] | None = Field(
        default=None, description="A recording to clone, as a `data:` URI or an allowed URL."
    )
    references: list[_Reference] | None = Field(
        default=None, max_length=1, description="`ref_audio` and `ref_text`."
    )
    model: str = Field(default="", description="Absent, or one of OpenAI's names: the default speech model.")
    response_format: str | None = Field(default=None, description=f"One of: {', '.join(FORMATS)}.")


@dataclass(frozen=True)
class Plan(AudioCall[SpeechRequest]):
    chunked: bool  # unless the request says otherwise


class Speaker(Workers):
    def __init__(self, client: Client, catalog: Catalog, media: MediaFetcher) -> None:
        super().__init__(client, catalog)
        self.media = media
        self._uploads = VoiceStore(client.broker, client.namespace)

    async def plan(self, order: SpeechOrder) -> Plan:
        """OpenAI's clients and vLLM-Omni's expect different defaults of format, pcm rate and chunking."""
        model = await self._catalog.model(SPEECH, order.model)
        openai_voice = await self.is_openai_voice(order.voice, model)
        openai_style = openai_voice or SPEECH.is_openai_name(order.model)
        audio_format = format_named(order.response_format or ("mp3" if openai_style else "wav"))
        usual_rate = OPENAI_PCM_RATE if openai_style and audio_format.name == "pcm" else None

        request = SpeechRequest.model_construct(
            **{name: getattr(order, name) for name in SpeechFields.model_fields}
        )
        request.dtype = "int16"
        reference = order.references[0] if order.references else None
        request.ref_text = order.ref_text or (reference.text if reference else None)
        uri = reference.audio_path if reference and not order.ref_audio else order.ref_audio
        if uri is not None:
            request.ref_audio = await self._recording(uri if isinstance(uri, list) else [uri])
        request.sample_rate = rate_for(audio_format, order.sample_rate) or usual_rate
        request.voice = self.aliased(order.voice, openai_voice)
        chunked = openai_style or audio_format.name not in ("wav", "flac")
        return Plan(SPEECH, order.model, model, request, audio_format, chunked)

    def aliased(self, voice: str | None, is_openai: bool) -> str | None:
        """None is the model's default."""
        return self._catalog.routing.voice_aliases.get((voice or "").lower(), None if is_openai else voice)

    async def is_openai_voice(self, voice: str | None, model: str) -> bool:
        if voice is None or voice.lower() not in OPENAI_VOICES:
            return False
        card = await self._catalog.card(SPEECH, model)
        if card and fold_name(voice) in map(fold_name, card.voices):
            return False
        with suppress(StoreUnavailableError):  # a broker without JetStream has no uploads
            return not await self._uploads.find(voice)
        return True

    async def _recording(self, uris: list[str]) -> bytes:
        if len(uris) != 1:
            raise invalid_field("ref_audio", "Send one recording.")
        files = await self.media.fetched(uris, "ref_audio", MAX_SAMPLE_BYTES)
        return files.get(uris[0]) or await asyncio.to_thread(inline_file, uris[0], "ref_audio")
