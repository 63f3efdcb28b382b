"""Serves one omni model as three services: chat, text-to-speech and text-to-image."""

import asyncio
from contextlib import aclosing
from typing import Any, Protocol

from omnibus import (
    Audio,
    ChatRequest,
    Client,
    End,
    Image,
    ImageRequest,
    OmnibusError,
    Progress,
    SpeechRequest,
    Usage,
)
from omnibus.errors import format_list, invalid_field, unsupported_field, validate_fields
from omnibus_services.pipeline.fan_out import FanOut
from omnibus_services.pipeline.merge import merge_streams
from omnibus_services.runtime.service import Frames, NextInput, Service, refuse_more
from omnibus_services.text.languages import language_code
from omnibus_services.text.stream import SEGMENT_BYTES, TextStream

_AUDIO_FORMAT_FIELDS = {"speed", "sample_rate", "dtype"}


class OmniModel(Protocol):
    """Describes an omni family to its pipeline."""

    name: str
    languages: tuple[str, ...]

    def read_aloud_fields(self, text: str, instructions: str | None) -> dict[str, Any]:
        """Return the `messages` and `max_tokens` that make the thinker read a text aloud."""


class _OmniService:
    max_jobs = 64  # This service only relays frames, and the stages have their own queues.

    def __init__(self, model: OmniModel, client: Client) -> None:
        self.capabilities: dict[str, Any] = {}
        self._model = model
        self._fan_out = FanOut(model.name, client)


class _ChatService(_OmniService):
    stage = "pipeline"

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = await asyncio.to_thread(ChatRequest.parse, fields)
        require_images = bool(request.modalities)
        request.modalities = request.modalities or (
            ["text", "audio", "image"] if request.wants("audio") else ["text"]
        )
        voice = request.model_dump(include=_AUDIO_FORMAT_FIELDS)
        if request.wants("audio") and request.chosen_voice not in (None, "default"):
            voice["voice"] = request.chosen_voice
            await self._fan_out.check_voice(voice)
        return self._fan_out.answer(request, voice, require_images)


class _SpeechService(_OmniService):
    stage = "tts"

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        request = validate_fields(SpeechRequest, fields)
        if not next_input and not request.input.strip():
            raise invalid_field("input", "There is no text to speak.")
        _refuse_fields(request, "speaker_embedding", "word_timestamps", "extra_params", "max_new_tokens")
        _refuse_fields(request, *request.extra_fields)
        if request.spoken_opening:
            raise unsupported_field("opening", "This model samples no voice, so it takes no frames.")
        if language_code(request.language) not in (None, *self._model.languages):
            raise unsupported_field("language", f"This model speaks {format_list(self._model.languages)}.")
        language = (language_code(request.language) or "und") if request.normalize else None
        return self._stream_speech(request, TextStream(request.input, next_input, language))

    async def _stream_speech(self, request: SpeechRequest, stream: TextStream) -> Frames:
        # The speaker is always named, or the thinker would choose anew for each segment.
        voice = request.model_dump(include={"ref_audio", *_AUDIO_FORMAT_FIELDS}) | {
            "voice": request.voice or "default"
        }
        silence = await self._fan_out.check_voice(voice)
        ends: list[End] = []  # Each segment has one.
        while text := await stream.read_segment(SEGMENT_BYTES):
            fields = self._model.read_aloud_fields(text, request.instructions) | {
                "modalities": ["audio"],
                "seed": request.seed,
            }
            async with aclosing(self._fan_out.answer(ChatRequest.parse(fields), voice)) as frames:
                async for frame in frames:
                    if isinstance(frame, Audio):
                        yield frame
                    elif isinstance(frame, End):
                        if not frame.usage.audio_seconds:
                            raise OmnibusError(
                                "internal", "The model answered without speech. Try another seed."
                            )
                        ends.append(frame)
        for audio in () if ends else silence:
            yield audio
        usage = Usage(
            input_tokens=sum(end.usage.input_tokens or 0 for end in ends),
            output_tokens=sum(end.usage.output_tokens or 0 for end in ends),
            audio_seconds=sum(end.usage.audio_seconds or 0 for end in ends)
            or sum(audio.seconds for audio in silence),
        )
        truncated = any(end.finish_reason == "length" for end in ends)
        yield End(finish_reason="length" if truncated else "stop", usage=usage)


class _ImageService(_OmniService):
    stage = "vision"

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = validate_fields(ImageRequest, fields)
        _refuse_fields(
            request, "negative_prompt", "true_cfg_scale", "flow_shift", "lora", "layers", "extra_params"
        )
        chat = request.model_dump(include={"size", "num_inference_steps", "guidance_scale"})
        chat |= {"messages": [{"role": "user", "content": request.prompt}], "modalities": ["image"]}
        seeds = [None if request.seed is None else request.seed ^ index for index in range(request.n)]
        return self._generate_images([ChatRequest.parse(chat | {"seed": seed}) for seed in seeds])

    async def _generate_images(self, requests: list[ChatRequest]) -> Frames:
        # Images are sent in order, so that a seed gives the same reply.
        images: dict[int, Image] = {}
        end, steps = End(), 0
        async with aclosing(
            merge_streams(*(self._generate_image(*numbered) for numbered in enumerate(requests)))
        ) as frames:
            async for frame in frames:
                if isinstance(frame, Progress):
                    yield Progress(step=(steps := steps + 1), total=frame.total * len(requests))
                elif isinstance(frame, Image):
                    images[frame.index] = frame
                elif isinstance(frame, End):
                    end = frame
        if len(images) < len(requests):
            raise OmnibusError("internal", "The model did not finish an image. Try another seed.")
        for index in sorted(images):
            yield images[index]
        yield End(usage=Usage(input_tokens=end.usage.input_tokens))

    async def _generate_image(self, index: int, request: ChatRequest) -> Frames:
        async with aclosing(self._fan_out.answer(request, {})) as frames:
            async for frame in frames:
                if isinstance(frame, Image):
                    frame.index = index
                yield frame


def omni_services(model: OmniModel, client: Client) -> list[Service]:
    return [service(model, client) for service in (_ChatService, _SpeechService, _ImageService)]


def _refuse_fields(request: SpeechRequest | ImageRequest, *names: str) -> None:
    for name in names:
        if getattr(request, name):
            raise unsupported_field(name, "This model has no use for it. Leave it out.")
