"""Serves one omni model as three services: chat, text-to-speech and text-to-image."""

import asyncio
from contextlib import aclosing
from typing import Any

from omnibus import (
    ChatRequest,
    Client,
    End,
    Image,
    ImageRequest,
    OmnibusError,
    Progress,
    Usage,
)
from omnibus.errors import validate_fields
from omnibus_services.pipeline.omni_base import AUDIO_FORMAT_FIELDS, OmniModel, OmniService, refuse_fields
from omnibus_services.pipeline.omni_speech import SpeechService
from omnibus_services.runtime.merge import merge_streams
from omnibus_services.runtime.service import Frames, NextInput, Service, refuse_more


class _ChatService(OmniService):
    stage = "pipeline"

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = await asyncio.to_thread(ChatRequest.parse, fields)
        require_images = bool(request.modalities)
        request.modalities = request.modalities or (
            ["text", "audio", "image"] if request.wants("audio") else ["text"]
        )
        voice = request.model_dump(include=AUDIO_FORMAT_FIELDS)
        if request.wants("audio") and request.chosen_voice not in (None, "default"):
            voice["voice"] = request.chosen_voice
            await self._fan_out.check_voice(voice)
        return self._fan_out.answer(request, voice, require_images)


class _ImageService(OmniService):
    stage = "vision"

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = validate_fields(ImageRequest, fields)
        refuse_fields(request, "negative_prompt", "flow_shift", "lora", "layers", "extra_params")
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
    return [service(model, client) for service in (_ChatService, SpeechService, _ImageService)]
