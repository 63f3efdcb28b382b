"""Follows one request from its arrival at a worker until it ends, fails or moves to another replica."""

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
from omnibus_services.runtime.metrics import StageMetrics, batch_sizes
from omnibus_services.runtime.reply_channel import ReplyChannel
from omnibus_services.runtime.service import Frames, Service, confirm_caller
from omnibus_services.runtime.tickets import IncomingRequest, TicketQueue

_MOVED = OmnibusError("cancelled", "Another worker has the request now.")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoint:
    """Holds the objects that all requests on one of a worker's subjects share."""

    broker: Broker
    service: Service
    admission: Admission
    tickets: TicketQueue
    metrics: StageMetrics


class Session:
    def __init__(self, endpoint: Endpoint, incoming: IncomingRequest, slot: AdmissionSlot) -> None:
        self._endpoint = endpoint
        self._incoming = incoming
        self._slot = slot
        self._channel = ReplyChannel(
            endpoint.broker, incoming.inbox, incoming.control, self.stop, self._hand_over
        )
        self._playback = Playback(time.monotonic() - (incoming.waited or 0))
        self._busy_seconds = 0.0  # This excludes waiting for admission or for the caller.
        self._task: asyncio.Task[End] | None = None
        self._stop_reason: OmnibusError | None = None

    def stop(self, reason: OmnibusError) -> None:
        if self._stop_reason is None:  # A second cancellation would interrupt the job's clean-up.
            self._stop_reason = reason
            if self._task:
                self._task.cancel()

    async def serve(self) -> None:
        request_id.set(self._incoming.request_id)
        confirm_caller.set(self._channel.confirm_caller)
        batch_sizes.set(self._endpoint.metrics.batch_sizes)
        with suppress(OmnibusError):  # Without the broker, the caller cannot be told.
            async with self._channel.open():
                outcome = await self._run_to_outcome()
                if outcome is _MOVED:
                    self._endpoint.metrics.observe_move()
                elif isinstance(outcome, End):
                    self._endpoint.metrics.observe_end(
                        outcome.finish_reason, self._playback, self._busy_seconds
                    )
                else:
                    self._endpoint.metrics.observe_end(outcome.code, self._playback, self._busy_seconds)
                    await self._channel.fail(outcome, self._endpoint.service.stage)
        self._endpoint.admission.leave(self._slot)
        # Both refer back to this session, and the cycles would keep the request in memory until the next
        # garbage collection.
        self._task = None
        del self._channel

    async def _run_to_outcome(self) -> End | OmnibusError:
        if self._stop_reason:
            return self._stop_reason
        try:
            fields = wire.unpack(self._incoming.request)
            envelope = validate_fields(Envelope, fields)
            request_id.set(envelope.request_id or self._incoming.request_id)
            self._task = asyncio.create_task(self._run_job(fields, envelope))
            return await self._task
        except asyncio.CancelledError:
            if self._stop_reason is None:
                raise
            return self._stop_reason
        except OmnibusError as error:
            return error
        except Exception as error:
            log.exception("A request failed.")
            message = f"The model failed on this request ({type(error).__name__}). See the worker's log."
            return OmnibusError("internal", message)

    async def _run_job(self, fields: dict[str, object], envelope: Envelope) -> End:
        channel, service = self._channel, self._endpoint.service
        channel.window = envelope.window
        next_input = channel.next_input if envelope.more else None
        try:
            # A bad request is refused without queueing. A request in parts is received only after admission,
            # which bounds the memory that parts take.
            job = None if envelope.parts else await service.accept(fields, next_input)
            with self._endpoint.metrics.track_running(await self._wait_for_slot()):
                if job is None:
                    job = await service.accept(await channel.receive_request(), next_input)
                elif envelope.more:
                    await channel.send(Ready())
                end = await self._relay(job)
        finally:
            self._endpoint.admission.leave(self._slot)
        await channel.send(end)
        return end

    async def _wait_for_slot(self) -> float:
        """Wait for an admission slot, and return how many seconds the request was queued."""
        endpoint, slot, moved = self._endpoint, self._slot, self._incoming.waited is not None
        endpoint.admission.enter(slot, moved)
        if not slot.admitted.is_set():
            withdraw = endpoint.tickets.offer(slot)
            try:
                with endpoint.metrics.queue_depth.track_inprogress():
                    await self._channel.send_heartbeat()
                    await slot.admitted.wait()
            finally:
                withdraw()
        elif not moved:
            return 0.0
        await self._channel.confirm_caller()
        return time.monotonic() - self._playback.requested_at

    async def _hand_over(self, claim_inbox: str) -> None:
        """Send a waiting request to the replica that claimed it. An empty reply refuses the claim."""
        endpoint, slot, packed = self._endpoint, self._slot, b""
        if endpoint.admission.waiting.get(slot.control) is slot and not self._stop_reason:
            waited = time.monotonic() - self._playback.requested_at
            packed = wire.pack(wire.as_map(self._incoming) | {"waited": waited})
        if not 0 < len(packed) <= endpoint.broker.max_payload:
            return await endpoint.broker.publish(claim_inbox, b"")
        slot.ticket_taken = True
        self.stop(_MOVED)
        endpoint.admission.leave(slot)
        await endpoint.broker.publish(claim_inbox, packed)

    async def _relay(self, job: Frames) -> End:
        resumed_at = time.monotonic()
        async with aclosing(job):
            async for frame in job:
                self._busy_seconds += time.monotonic() - resumed_at
                if isinstance(frame, End):
                    return frame
                if seconds := frame.seconds if isinstance(frame, Audio) else 0.0:
                    self._endpoint.metrics.observe_audio(self._playback, seconds)
                await self._channel.send(frame)
                self._playback.discount_backpressure(seconds, resumed_at := time.monotonic())
        raise RuntimeError("The job finished without an End frame.")
