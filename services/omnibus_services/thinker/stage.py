"""The `thinker` stage serves any family's chat model."""

import asyncio
from typing import Any, Protocol

from omnibus.client import Client
from omnibus.errors import unsupported_field
from omnibus.protocol.requests.chat import ChatRequest
from omnibus_services.runtime.service import Frames, NextInput, refuse_more


class Thinker(Protocol):
    capabilities: dict[str, Any]
    max_jobs: int

    async def answer(self, request: ChatRequest) -> Frames:
        """Check the request, and return its job: `Text` and perhaps `Codes`, then an `End`."""


class ThinkerStage:
    stage = "thinker"

    def __init__(self, thinker: Thinker, client: Client) -> None:
        self.capabilities = thinker.capabilities
        self.max_jobs = thinker.max_jobs
        self._thinker = thinker

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = await asyncio.to_thread(ChatRequest.parse, fields)
        if not self.capabilities.get("omni"):
            request.refuse_images()
            if request.audio_parts:
                raise unsupported_field("messages", "This model takes text alone. Send audio to a pipeline.")
            if "audio" in (request.modalities or ()):
                raise unsupported_field(
                    "modalities", "This model gives text alone. Ask a pipeline for audio."
                )
        elif {*(request.modalities or ())} - {"text"} and not request.codes:
            problem = (
                "The thinker writes speech and images as codes. Ask the model's pipeline, or set `codes`."
            )
            raise unsupported_field("modalities", problem)
        return await self._thinker.answer(request)


create_service = ThinkerStage  # The registry looks for this name in every stage.
