"""One request, from its arrival at a worker to its `end` or `error`, or to its move to another."""

import asyncio
import logging
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass

from omnibus.errors import OmnibusError, validate_fields
from omnibus.playback import Playback
from omnibus.protocol import wire
from omnibus.protocol.frames import Audio, End, Ready
from omnibus.protocol.request_ids import request_id
from omnibus.protocol.requests.base import Envelope
from omnibus.transport.broker import Broker
from omnibus_services.runtime.admission import Admission, AdmissionSlot
from omnibus_services.runtime.metrics import Meter, batch_sizes
from omnibus_services.runtime.reply_channel import ReplyChannel
from omnibus_services.runtime.service import Frames, Service, confirm_caller
from omnibus_services.runtime.tickets import Arrival, Tickets

_MOVED = OmnibusError("cancelled", "Another worker has the request now.")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoint:
    """What the requests on one of a worker's subjects share."""

    broker: Broker
    service: Service
    admission: Admission
    tickets: Tickets
    meter: Meter


class Session:
    def __init__(self, desk: Endpoint, arrival: Arrival, place: AdmissionSlot) -> None:
        self._desk = desk
        self._arrival = arrival
        self._place = place
        self._caller = ReplyChannel(desk.broker, arrival.inbox, arrival.control, self.stop, self._hand_over)
        self._playback = Playback(time.monotonic() - (arrival.waited or 0))
        self._worked = 0.0  # seconds, without those of waiting for a slot or for the caller
        self._work: asyncio.Task[End] | None = None
        self._stopped_by: OmnibusError | None = None

    def stop(self, reason: OmnibusError) -> None:
        if self._stopped_by is None:  # a second cancellation would cut the job's clean-up short
            self._stopped_by = reason
            if self._work:
                self._work.cancel()

    async def serve(self) -> None:
        request_id.set(self._arrival.request_id)
        confirm_caller.set(self._caller.confirm_present)
        batch_sizes.set(self._desk.meter.batch_sizes)
        with suppress(OmnibusError):  # without the broker, there is no one to tell
            async with self._caller.attended():
                outcome = await self._outcome()
                if outcome is _MOVED:
                    self._desk.meter.moved()
                elif isinstance(outcome, End):
                    self._desk.meter.ended(outcome.finish_reason, self._playback, self._worked)
                else:
                    self._desk.meter.ended(outcome.code, self._playback, self._worked)
                    await self._caller.fail(outcome, self._desk.service.stage)
        self._desk.admission.leave(self._place)
        # Both point back here, and would keep the request in memory until garbage is next collected.
        self._work = None
        del self._caller

    async def _outcome(self) -> End | OmnibusError:
        if self._stopped_by:
            return self._stopped_by
        try:
            fields = wire.unpack(self._arrival.request)
            envelope = validate_fields(Envelope, fields)
            request_id.set(envelope.request_id or self._arrival.request_id)
            self._work = asyncio.create_task(self._answer(fields, envelope))
            return await self._work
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

    async def _answer(self, fields: dict[str, object], envelope: Envelope) -> End:
        caller, service = self._caller, self._desk.service
        caller.window = envelope.window
        next_input = caller.next_input if envelope.more else None
        try:
            # A bad request is refused without queueing. Parts wait for a slot, which bounds their memory.
            job = None if envelope.parts else await service.accept(fields, next_input)
            with self._desk.meter.running(await self._wait_for_slot()):
                if job is None:
                    job = await service.accept(await caller.receive_request(), next_input)
                elif envelope.more:
                    await caller.send(Ready())
                end = await self._relay(job)
        finally:
            self._desk.admission.leave(self._place)
        await caller.send(end)
        return end

    async def _wait_for_slot(self) -> float:
        """Gives the seconds that the request has been held."""
        desk, place, moved = self._desk, self._place, self._arrival.waited is not None
        desk.admission.enter(place, moved)
        if not place.admitted.is_set():
            withdraw = desk.tickets.offer(place)
            try:
                with desk.meter.queue_depth.track_inprogress():
                    await self._caller.beat()
                    await place.admitted.wait()
            finally:
                withdraw()
        elif not moved:
            return 0.0
        await self._caller.confirm_present()
        return time.monotonic() - self._playback.asked_at

    async def _hand_over(self, claimer: str) -> None:
        desk, place, packed = self._desk, self._place, b""
        if desk.admission.held.get(place.control) is place and not self._stopped_by:
            waited = time.monotonic() - self._playback.asked_at
            packed = wire.pack(wire.as_map(self._arrival) | {"waited": waited})
        if not 0 < len(packed) <= desk.broker.max_payload:
            return await desk.broker.publish(claimer, b"")
        place.redeemed = True
        self.stop(_MOVED)
        desk.admission.leave(place)
        await desk.broker.publish(claimer, packed)

    async def _relay(self, job: Frames) -> End:
        resumed_at = time.monotonic()
        async with aclosing(job):
            async for frame in job:
                self._worked += time.monotonic() - resumed_at
                if isinstance(frame, End):
                    return frame
                if seconds := frame.seconds if isinstance(frame, Audio) else 0.0:
                    self._desk.meter.heard(self._playback, seconds)
                await self._caller.send(frame)
                self._playback.discount_backpressure(seconds, resumed_at := time.monotonic())
        raise RuntimeError("The job finished without an End frame.")
