"""One request, from its arrival at a worker to its `end` or `error`."""

import asyncio
import logging
from contextlib import aclosing, suppress

from omnibus import wire
from omnibus.broker import Broker
from omnibus.errors import OmnibusError, validated
from omnibus.frames import End, Ready
from omnibus.requests import Envelope
from omnibus_services.runtime.admission import Admission
from omnibus_services.runtime.caller import Caller
from omnibus_services.runtime.service import Frames, Service

log = logging.getLogger(__name__)


class Session:
    def __init__(
        self, broker: Broker, inbox: str, control: str, service: Service, admission: Admission
    ) -> None:
        self._caller = Caller(broker, inbox, control, self.stop)
        self._service = service
        self._admission = admission
        self._work: asyncio.Task[None] | None = None
        self._stopped_by: OmnibusError | None = None

    def stop(self, reason: OmnibusError) -> None:
        if self._stopped_by is None:  # a second cancellation would cut the job's clean-up short
            self._stopped_by = reason
            if self._work:
                self._work.cancel()

    async def serve(self, request: bytes) -> None:
        with suppress(OmnibusError):  # without the broker, there is no one to tell
            async with self._caller.attended():
                if error := self._stopped_by or await self._failure_of(request):
                    await self._caller.fail(error, self._service.stage)

    async def _failure_of(self, request: bytes) -> OmnibusError | None:
        self._work = asyncio.create_task(self._answer(request))
        try:
            await self._work
        except asyncio.CancelledError:
            if self._stopped_by is None:
                raise
            return self._stopped_by
        except OmnibusError as error:
            return error
        except Exception as error:
            log.exception("A request failed.")
            message = f"The model failed on this request ({type(error).__name__}). See the worker's log."
            return OmnibusError("internal", message)
        return None

    async def _answer(self, request: bytes) -> None:
        caller = self._caller
        fields = wire.unpack(request)
        envelope = validated(Envelope, fields)
        caller.window = envelope.window
        next_input = caller.next_input if envelope.more else None
        # A bad request is refused without queueing. Parts wait for a slot, which bounds their memory.
        job = None if envelope.parts else await self._service.accept(fields, next_input)
        async with self._admission.slot(caller):
            if job is None:
                job = await self._service.accept(await caller.receive_request(), next_input)
            elif envelope.more:
                await caller.send(Ready())
            end = await self._relay(job)
        await caller.send(end)

    async def _relay(self, job: Frames) -> End:
        async with aclosing(job):
            async for frame in job:
                if isinstance(frame, End):
                    return frame
                await self._caller.send(frame)
        raise RuntimeError("The job finished without an End frame.")
