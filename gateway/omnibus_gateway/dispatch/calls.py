"""Sends a request to a worker of the chosen model, and reports failures."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from omnibus import Client, Frame, OmnibusError
from omnibus.audio import EncodedAudio, Encoding, record
from omnibus.errors import invalid_field
from omnibus.formats import AudioFormat
from omnibus.protocol.kinds import Kind
from omnibus.protocol.retries import is_retry
from omnibus.transport.stream import prepend_frames
from omnibus_gateway.dispatch.body_hold import release_body
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.whole_replies import limit_audio
from omnibus_gateway.log_fields import note_model
from omnibus_gateway.metrics import FAILED_CALLS

RequestT = TypeVar("RequestT", bound=BaseModel, covariant=True)
T = TypeVar("T")


@dataclass(frozen=True)
class WorkerCall(Generic[RequestT]):
    kind: Kind
    requested_model: str  # This is the request's `model`, which may be an alias or empty.
    model: str  # This is the served name that `requested_model` resolves to.
    request: RequestT


@dataclass(frozen=True)
class AudioCall(WorkerCall[RequestT]):
    format: AudioFormat


class Workers:
    def __init__(self, client: Client, catalog: Catalog) -> None:
        self._client = client
        self._catalog = catalog

    @asynccontextmanager
    async def open_stream(
        self, call: WorkerCall[BaseModel], more: AsyncIterator[str] | None = None
    ) -> AsyncIterator[AsyncIterator[Frame]]:
        """Run the call on the first stage of its kind that serves the model, and wait for the first frame."""
        if call.model in self._catalog.routing.removed:  # A batch or a socket may outlast a reload.
            call = replace(call, model=await self._catalog.resolve_model(call.kind, call.requested_model))
        try:
            async with self._open_first_stage(call, more) as frames:
                release_body.get()()
                yield frames
        except OmnibusError as error:
            note_model(call.model)
            stage = error.stage or call.kind.stages[0]
            FAILED_CALLS.labels(self._catalog.metric_label(call.model), stage, error.code).inc()
            raise

    @asynccontextmanager
    async def _open_first_stage(
        self, call: WorkerCall[BaseModel], more: AsyncIterator[str] | None
    ) -> AsyncIterator[AsyncIterator[Frame]]:
        for stage in call.kind.stages:
            async with self._client.run(stage, call.model, call.request, more=more) as frames:
                try:
                    all_frames = prepend_frames(await anext(frames), frames)
                except OmnibusError as error:
                    if error.code != "no_worker" or error.stage:
                        raise
                    card = await self._catalog.find_card(call.kind, call.model)
                    # In a model with several stages, one stage cannot stand in for another.
                    if card and len(card.stages) > 1:
                        break
                    continue
                yield all_frames
                return
        raise await self._catalog.explain_no_worker(call.kind, call.requested_model, call.model)

    async def collect_response(
        self, call: WorkerCall[BaseModel], collect: Callable[[AsyncIterator[Frame]], Awaitable[T]]
    ) -> T:
        """Collect the whole response. Nothing has been sent yet, so retry once if the worker is lost."""

        async def attempt() -> T:
            async with self.open_stream(call) as frames:
                with limit_audio(frames, call.kind) as limited:
                    return await collect(limited)

        try:
            return await attempt()
        except OmnibusError as error:
            if error.code != "worker_lost" or not await self._catalog.has_worker(call.kind, call.model):
                raise
        token = is_retry.set(True)
        try:
            return await attempt()
        finally:
            is_retry.reset(token)

    async def call_voices(self, operation: Literal["list", "add", "remove"], **fields: Any) -> dict[str, Any]:
        try:
            return await self._client.voices(operation, **fields)
        except OmnibusError as error:
            FAILED_CALLS.labels(operation, "voices", error.code).inc()
            raise

    @asynccontextmanager
    async def stream_audio(self, call: AudioCall[BaseModel]) -> AsyncIterator[Encoding]:
        """Encode the audio as a stream, and wait for its first chunk."""
        async with self.open_stream(call) as frames:
            encoding = Encoding(frames, call.format.name)
            await encoding.start()
            yield encoding

    @asynccontextmanager
    async def record_audio(self, call: AudioCall[BaseModel]) -> AsyncIterator[EncodedAudio]:
        async with AsyncExitStack() as files:
            yield await self.collect_response(
                call, lambda frames: files.enter_async_context(record(frames, call.format.name))
            )


def choose_sample_rate(audio_format: AudioFormat, requested: int | None) -> int | None:
    """Return the sample rate to request from the worker. Some formats allow only one."""
    if audio_format.fixed_rate and requested not in (None, audio_format.fixed_rate):
        raise invalid_field(
            "sample_rate", f"{audio_format.name} is always {audio_format.fixed_rate} Hz. Leave this out."
        )
    return requested or audio_format.fixed_rate
