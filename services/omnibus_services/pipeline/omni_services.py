"""One fan-out as three stages: a chat, a speech model and an image model."""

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
from omnibus_services.pipeline.merging import merged
from omnibus_services.runtime.service import Frames, NextInput, Service, refuse_more
from omnibus_services.text.languages import language_code
from omnibus_services.text.stream import SEGMENT_BYTES, TextStream

_SIGNAL = {"speed", "sample_rate", "dtype"}


class Omni(Protocol):
    """A family's part in its pipeline."""

    name: str
    languages: tuple[str, ...]

    def reading(self, text: str, instructions: str | None) -> dict[str, Any]:
        """The `messages` and `max_tokens` that have the thinker read a text aloud."""


class _Front:
    max_jobs = 64  # it only passes frames on, and the stages have queues of their own

    def __init__(self, model: Omni, client: Client) -> None:
        self.capabilities: dict[str, Any] = {}
        self._model = model
        self._fan_out = FanOut(model.name, client)


class _Chat(_Front):
    stage = "pipeline"

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = await asyncio.to_thread(ChatRequest.parse, fields)
        must_paint = bool(request.modalities)
        request.modalities = request.modalities or (
            ["text", "audio", "image"] if request.wants("audio") else ["text"]
        )
        voice = request.model_dump(include=_SIGNAL)
        if request.wants("audio") and request.chosen_voice not in (None, "default"):
            voice["voice"] = request.chosen_voice
            await self._fan_out.silence(voice)
        return self._fan_out.answer(request, voice, must_paint)


class _Speech(_Front):
    stage = "tts"

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        request = validate_fields(SpeechRequest, fields)
        if not next_input and not request.input.strip():
            raise invalid_field("input", "There is no text to speak.")
        _refuse(request, "speaker_embedding", "word_timestamps", "extra_params", "max_new_tokens")
        if language_code(request.language) not in (None, *self._model.languages):
            raise unsupported_field("language", f"This model speaks {format_list(self._model.languages)}.")
        language = (language_code(request.language) or "und") if request.normalize else None
        return self._speech(request, TextStream(request.input, next_input, language))

    async def _speech(self, request: SpeechRequest, stream: TextStream) -> Frames:
        # The speaker is always named, or the thinker would choose anew for each passage.
        voice = request.model_dump(include={"ref_audio", *_SIGNAL}) | {"voice": request.voice or "default"}
        silence = await self._fan_out.silence(voice)
        ends: list[End] = []  # of each passage
        while text := await stream.read_passage(SEGMENT_BYTES):
            fields = self._model.reading(text, request.instructions) | {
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
        cut = any(end.finish_reason == "length" for end in ends)
        yield End(finish_reason="length" if cut else "stop", usage=usage)


class _Pictures(_Front):
    stage = "vision"

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = validate_fields(ImageRequest, fields)
        _refuse(request, "negative_prompt", "true_cfg_scale", "flow_shift", "lora", "layers", "extra_params")
        chat = request.model_dump(include={"size", "num_inference_steps", "guidance_scale"})
        chat |= {"messages": [{"role": "user", "content": request.prompt}], "modalities": ["image"]}
        seeds = [None if request.seed is None else request.seed ^ index for index in range(request.n)]
        return self._pictures([ChatRequest.parse(chat | {"seed": seed}) for seed in seeds])

    async def _pictures(self, requests: list[ChatRequest]) -> Frames:
        made: dict[int, Image] = {}  # and sent in order, so that a seed gives the same reply
        end, steps = End(), 0
        async with aclosing(
            merged(*(self._picture(*numbered) for numbered in enumerate(requests)))
        ) as frames:
            async for frame in frames:
                if isinstance(frame, Progress):
                    yield Progress(step=(steps := steps + 1), total=frame.total * len(requests))
                elif isinstance(frame, Image):
                    made[frame.index] = frame
                elif isinstance(frame, End):
                    end = frame
        if len(made) < len(requests):
            raise OmnibusError("internal", "The model did not finish a picture. Try another seed.")
        for index in sorted(made):
            yield made[index]
        yield End(usage=Usage(input_tokens=end.usage.input_tokens))

    async def _picture(self, index: int, request: ChatRequest) -> Frames:
        async with aclosing(self._fan_out.answer(request, {})) as frames:
            async for frame in frames:
                if isinstance(frame, Image):
                    frame.index = index
                yield frame


def fan_out(model: Omni, client: Client) -> list[Service]:
    return [front(model, client) for front in (_Chat, _Speech, _Pictures)]


def _refuse(request: SpeechRequest | ImageRequest, *names: str) -> None:
    for name in names:
        if getattr(request, name):
            raise unsupported_field(name, "This model has no use for it. Leave it out.")
