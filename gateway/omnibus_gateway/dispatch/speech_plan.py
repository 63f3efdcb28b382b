"""Turns the parameters of any speech route into a call to a TTS worker."""

import asyncio
from dataclasses import dataclass

from pydantic import Field

from omnibus import Client, SpeechRequest
from omnibus.errors import invalid_field
from omnibus.formats import FORMATS, get_audio_format
from omnibus.protocol.kinds import SPEECH
from omnibus.protocol.requests.base import Request
from omnibus.protocol.requests.speech import SECOND_RECORDINGS, SpeechFields
from omnibus.protocol.requests.voices import MAX_SAMPLE_BYTES, fold_name
from omnibus.voice_routing import model_for_voice, named_voice
from omnibus.voice_store import VoiceStore
from omnibus_gateway.dispatch.calls import AudioCall, Workers, choose_sample_rate
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.media import MediaFetcher, decode_data_uri
from omnibus_gateway.dispatch.openai_voices import OpenAINamedUploads

OPENAI_PCM_RATE = 24_000
OPENAI_VOICES = {"alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"}
OPENAI_VOICES |= {"marin", "nova", "onyx", "sage", "shimmer", "verse"}


class _Reference(Request):
    audio_path: str
    text: str | None = None


class SpeechParams(SpeechFields):
    ref_audio: str | list[str] | None = Field(
        default=None, description="A recording to clone, as a `data:` URI or an allowed URL."
    )
    ref_audio_2: str | None = Field(
        default=None, description="The same, for the second speaker of a dialogue."
    )
    emo_audio: str | None = Field(
        default=None, description="The same, with the emotion to copy. It may also be in `extra_params`."
    )
    references: list[_Reference] | None = Field(
        default=None, max_length=1, description="`ref_audio` and `ref_text`."
    )
    model: str = Field(default="", description="Absent, or one of OpenAI's names: the default speech model.")
    response_format: str | None = Field(
        default=None,
        description="The default is wav, or mp3 with one of OpenAI's names.",
        json_schema_extra={"enum": [*FORMATS, None]},
    )


@dataclass(frozen=True)
class SpeechPlan(AudioCall[SpeechRequest]):
    chunked: bool  # This is the default delivery, which the request may override.


class SpeechDispatcher(Workers):
    def __init__(self, client: Client, catalog: Catalog, media: MediaFetcher) -> None:
        super().__init__(client, catalog)
        self.media = media
        self._store = VoiceStore(client.broker, client.namespace)
        self.uploads = OpenAINamedUploads(self._store, OPENAI_VOICES)

    async def plan(
        self, params: SpeechParams, *, openai_style: bool = False, default_reference: bytes | None = None
    ) -> SpeechPlan:
        """Choose the model, and fill in the defaults that differ between OpenAI and vLLM-Omni.

        `default_reference` is the recording to clone if `params` has none.
        """
        model = await self._catalog.resolve_model(SPEECH, params.model)
        openai_voice = await self.is_openai_voice(params.voice, model)
        openai_style |= openai_voice or SPEECH.is_openai_name(params.model)
        audio_format = get_audio_format(params.response_format or ("mp3" if openai_style else "wav"))
        default_rate = OPENAI_PCM_RATE if openai_style and audio_format.name == "pcm" else None

        request = SpeechRequest.model_construct(
            **{name: getattr(params, name) for name in SpeechFields.model_fields}
        )
        request.dtype = "int16"
        reference = params.references[0] if params.references else None
        request.ref_text = params.ref_text or (reference.text if reference else None)
        uri = reference.audio_path if reference and not params.ref_audio else params.ref_audio
        request.ref_audio = default_reference if uri is None else await self._load_recording(uri, "ref_audio")
        for field in SECOND_RECORDINGS:
            if (uri := getattr(params, field)) is not None:
                setattr(request, field, await self._load_recording(uri, field))
        request.sample_rate = choose_sample_rate(audio_format, params.sample_rate) or default_rate
        self._apply_voice_aliases(request, openai_voice)
        names_no_model = not params.model or (SPEECH.is_openai_name(params.model) and model != params.model)
        # Beside a recording or an embedding, the voice's name is only a label.
        is_cloned = request.ref_audio is not None or request.speaker_embedding is not None
        if names_no_model and not is_cloned and (voice := named_voice(request)):
            model = await model_for_voice(voice, model, await self._catalog.speech_cards(), self._store)
        chunked = openai_style or audio_format.name not in ("wav", "flac")
        return SpeechPlan(SPEECH, params.model, model, request, audio_format, chunked)

    def _apply_voice_aliases(self, request: SpeechRequest, is_openai: bool) -> None:
        """A request's own aliases win over the stack's. The worker applies those that it is sent."""
        if request.has_voice_marks:
            request.voice_aliases = {**self._catalog.routing.voice_aliases, **request.voice_aliases}
        if (request.voice or "").lower() not in request.voice_aliases:
            request.voice = self.resolve_voice(request.voice, is_openai)

    def resolve_voice(self, voice: str | None, is_openai: bool) -> str | None:
        """Apply the stack's voice aliases. None selects the model's default voice."""
        return self._catalog.routing.voice_aliases.get((voice or "").lower(), None if is_openai else voice)

    async def is_openai_voice(self, voice: str | None, model: str) -> bool:
        if voice is None or voice.lower() not in OPENAI_VOICES:
            return False
        card = await self._catalog.find_card(SPEECH, model)
        if card and fold_name(voice) in map(fold_name, card.voices):
            return False
        return not await self.uploads.has(voice)

    async def _load_recording(self, uri: str | list[str], field: str) -> bytes:
        uris = uri if isinstance(uri, list) else [uri]
        if len(uris) != 1:
            raise invalid_field(field, "Send one recording.")
        files = await self.media.fetch(uris, field, MAX_SAMPLE_BYTES)
        return files.get(uris[0]) or await asyncio.to_thread(decode_data_uri, uris[0], field)
