"""Implements the asyncio client, which the gateway uses like any other caller."""

import asyncio
import json
from collections.abc import AsyncIterable, Mapping
from contextlib import suppress
from typing import Any, Literal, Self

from nats.aio.msg import Msg
from pydantic import BaseModel

from omnibus.errors import OmnibusError, validate_fields
from omnibus.noise_gate import join_quiet_pieces
from omnibus.protocol import wire
from omnibus.protocol.cards import MANAGER_STAGE, Card
from omnibus.protocol.requests.chat import ChatRequest
from omnibus.protocol.requests.image import ImageRequest
from omnibus.protocol.requests.sound import SoundRequest
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.protocol.requests.turns import TurnsRequest
from omnibus.protocol.subjects import DEFAULT_NAMESPACE, check_namespace, run_subject
from omnibus.protocol.worker_states import WorkerState
from omnibus.transcripts import TranscriptionRequest
from omnibus.transport.broker import DEFAULT_URL, Broker, is_no_responders
from omnibus.transport.stream import Stream

DEFAULT_WINDOW = 4


class Client:
    """Calls the workers of one namespace.

    async with Client() as client, client.speak(model, "Hello.") as frames:
        async for frame in frames:
            ...
    """

    def __init__(self, url: str = DEFAULT_URL, namespace: str = DEFAULT_NAMESPACE) -> None:
        self.namespace = check_namespace(namespace)
        self.broker = Broker(url)

    async def __aenter__(self) -> Self:
        await self.broker.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.broker.close()

    def run(
        self,
        stage: str,
        model: str,
        request: BaseModel | Mapping[str, Any],
        *,
        more: AsyncIterable[str | list[int] | bytes] | None = None,
        window: int = DEFAULT_WINDOW,
    ) -> Stream:
        """Send a request to any stage. `more` streams further input while the job runs."""
        fields = wire.as_map(request) if isinstance(request, BaseModel) else dict(request)
        return Stream(self.broker, run_subject(self.namespace, stage, model), fields, more, window)

    def speak(
        self, model: str, text: str, *, more: AsyncIterable[str] | None = None, **fields: Any
    ) -> Stream:
        """Synthesize speech. `fields` are those of `SpeechRequest`."""
        return self.run("tts", model, validate_fields(SpeechRequest, {"input": text, **fields}), more=more)

    def transcribe(self, model: str, file: bytes, **fields: Any) -> Stream:
        """Transcribe an audio file. `fields` are those of `TranscriptionRequest`."""
        return self.run("transcriber", model, validate_fields(TranscriptionRequest, {"file": file, **fields}))

    def detect_turns(self, audio: AsyncIterable[bytes], sample_rate: int, **fields: Any) -> Stream:
        """Find the turns in a stream of mono 16-bit PCM. `fields` are those of `TurnsRequest`."""
        request = validate_fields(TurnsRequest, {"sample_rate": sample_rate, **fields})
        # Noise is held back only once any turn has ended, so it delays no event but `silence`.
        hangover = max(request.longest_silence_ms, request.silence_duration_ms) / 1000 + 1
        return self.run("turns", "detect", request, more=join_quiet_pieces(audio, sample_rate, hangover))

    def chat(
        self, model: str, messages: list[dict[str, Any]], *, stage: str = "pipeline", **fields: Any
    ) -> Stream:
        """Chat with a pipeline, or with a chat model if `stage` is "thinker".

        `fields` are those of `ChatRequest`.
        """
        return self.run(stage, model, ChatRequest.parse({"messages": messages, **fields}))

    def sound(self, model: str, text: str, **fields: Any) -> Stream:
        """Generate the sound that a text describes. `fields` are those of `SoundRequest`."""
        return self.run("audio-diffusion", model, validate_fields(SoundRequest, {"input": text, **fields}))

    def image(self, model: str, prompt: str, **fields: Any) -> Stream:
        """Generate images. `fields` are those of `ImageRequest`."""
        return self.run("vision", model, validate_fields(ImageRequest, {"prompt": prompt, **fields}))

    async def voices(
        self, operation: Literal["list", "get", "add", "remove"], **fields: Any
    ) -> dict[str, Any]:
        """Call the `voices` service, and return its `result`."""
        return await self._call_service(
            "voices", operation, fields, "No voices service is running: omnibus worker voices"
        )

    async def models(
        self, operation: Literal["list", "load", "unload", "reload"], model: str | None = None
    ) -> list[WorkerState]:
        """Call the `models` service. Return the state that it leaves the model's workers in, or all."""
        result = await self._call_service(
            MANAGER_STAGE,
            operation,
            {"model": model},
            "No manager is running. Start the models with `omnibus serve` or `omnibus worker --managed`.",
        )
        return [WorkerState.model_validate(worker) for worker in result["workers"]]

    async def _call_service(
        self, stage: str, operation: str, fields: dict[str, Any], if_absent: str
    ) -> dict[str, Any]:
        try:
            return await self.run(stage, operation, fields).result()
        except OmnibusError as error:
            if error.code == "no_worker" and not error.stage:
                raise OmnibusError("no_worker", if_absent) from None
            raise

    async def discover(self, seconds: float = 0.1) -> list[Card]:
        """Return the cards of the workers that answer within `seconds`, sorted by stage and name."""
        cards = []
        for reply in await self.gather(f"$SRV.INFO.{self.namespace}", seconds):
            with suppress(ValueError, KeyError, TypeError):  # Another program's service may have this name.
                cards.append(Card.from_metadata(json.loads(reply)["metadata"]))
        return sorted(cards, key=lambda card: (card.stage, card.name, card.started))

    async def gather(self, subject: str, seconds: float) -> list[bytes]:
        """Collect a reply from every subscriber. Their number is unknown, so this waits for `seconds`."""
        replies = []
        no_responders = asyncio.Event()

        async def collect(message: Msg) -> None:
            if is_no_responders(message):
                no_responders.set()
            else:
                replies.append(message.data)

        inbox = self.broker.new_inbox()
        subscription = await self.broker.subscribe(inbox, collect)
        try:
            await self.broker.publish(subject, b"", inbox)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await no_responders.wait()
        finally:
            await self.broker.unsubscribe(subscription)
        self.broker.check_permitted(subject, inbox)
        return replies
