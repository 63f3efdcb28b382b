"""What every route does with a request once it knows the model: call a worker, and explain a failure."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel

from omnibus import Client, Frame, OmnibusError
from omnibus.audio import Encoding, Recording, record
from omnibus.formats import AudioFormat
from omnibus.protocol.kinds import Kind
from omnibus.transport.stream import prepend_frames
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.metrics import FAILED_CALLS

Request = TypeVar("Request", bound=BaseModel, covariant=True)
Result = TypeVar("Result")


@dataclass(frozen=True)
class WorkerCall(Generic[Request]):
    kind: Kind
    asked_for: str  # the request's `model`
    model: str  # the served name that it stands for
    request: Request


@dataclass(frozen=True)
class AudioCall(WorkerCall[Request]):
    format: AudioFormat


class Workers:
    def __init__(self, client: Client, catalog: Catalog) -> None:
        self._client = client
        self._catalog = catalog

    @asynccontextmanager
    async def frames(self, call: WorkerCall[BaseModel]) -> AsyncIterator[AsyncIterator[Frame]]:
        """Once the first has come, from the first of the kind's stages that has the model."""
        try:
            async with self._frames(call) as frames:
                yield frames
        except OmnibusError as error:
            stage = error.stage or call.kind.stages[0]
            FAILED_CALLS.labels(self._catalog.label(call.model), stage, error.code).inc()
            raise

    @asynccontextmanager
    async def _frames(self, call: WorkerCall[BaseModel]) -> AsyncIterator[AsyncIterator[Frame]]:
        for stage in call.kind.stages:
            async with self._client.run(stage, call.model, call.request) as frames:
                try:
                    whole = prepend_frames(await anext(frames), frames)
                except OmnibusError as error:
                    if error.code != "no_worker" or error.stage:
                        raise
                    card = await self._catalog.card(call.kind, call.model)
                    if card and len(card.stages) > 1:  # no stage of such a model stands in for another
                        break
                    continue
                yield whole
                return
        raise await self._catalog.absence(call.kind, call.asked_for, call.model)

    async def whole(
        self, call: WorkerCall[BaseModel], collect: Callable[[AsyncIterator[Frame]], Awaitable[Result]]
    ) -> Result:
        """Its caller has had nothing yet, so after a lost worker it starts again."""
        try:
            async with self.frames(call) as frames:
                return await collect(frames)
        except OmnibusError as error:
            if error.code != "worker_lost" or not await self._catalog.has_worker(call.kind, call.model):
                raise
        async with self.frames(call) as frames:
            return await collect(frames)

    async def voices(self, operation: Literal["list", "add", "remove"], **fields: Any) -> dict[str, Any]:
        try:
            return await self._client.voices(operation, **fields)
        except OmnibusError as error:
            FAILED_CALLS.labels(operation, "voices", error.code).inc()
            raise

    @asynccontextmanager
    async def encoding(self, call: AudioCall[BaseModel]) -> AsyncIterator[Encoding]:
        """The audio as it comes, once the first of it has."""
        async with self.frames(call) as frames:
            encoding = Encoding(frames, call.format.name)
            await encoding.start()
            yield encoding

    @asynccontextmanager
    async def recording(self, call: AudioCall[BaseModel]) -> AsyncIterator[Recording]:
        async with AsyncExitStack() as files:
            yield await self.whole(
                call, lambda frames: files.enter_async_context(record(frames, call.format.name))
            )
