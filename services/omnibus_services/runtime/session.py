"""Follows one request from its arrival at a worker until it ends, fails or moves to another replica."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

from omnibus.errors import OmnibusError, validate_fields
from omnibus.playback import Playback
from omnibus.protocol import wire
from omnibus.protocol.callers import caller
from omnibus.protocol.frames import Audio, End, Input, Ready
from omnibus.protocol.request_ids import request_id
from omnibus.protocol.requests.base import Envelope
from omnibus.protocol.retries import is_retry
from omnibus.transport.broker import Broker
from omnibus_services.runtime.admission import Admission, AdmissionSlot
from omnibus_services.runtime.handover import IncomingRequest
from omnibus_services.runtime.metrics import StageMetrics, batch_sizes
from omnibus_services.runtime.replicas import Replicas
from omnibus_services.runtime.reply_channel import ReplyChannel
from omnibus_services.runtime.service import Frames, Service, confirm_caller
from omnibus_services.runtime.tickets import TicketQueue
from omnibus_services.runtime.workload import current_workload, expect_audio

_MOVED = OmnibusError("cancelled", "Another worker has the request now.")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoint:
    """Holds the objects that all requests on one of a worker's subjects share."""

    broker: Broker
    service: Service
    admission: Admission
    tickets: TicketQueue
    replicas: Replicas
    metrics: StageMetrics


class Session:
    def __init__(self, endpoint: Endpoint, incoming: IncomingRequest, slot: AdmissionSlot) -> None:
        self._endpoint = endpoint
        self._incoming = incoming
        self._slot = slot
        self._workload = slot.workload
        self._channel = ReplyChannel(
            endpoint.broker,
            incoming.inbox,
            incoming.control,
            self.stop,
            self._hand_over,
            partial(endpoint.admission.idle, slot),
        )
        self._playback = Playback(time.monotonic() - (incoming.waited or 0))
        self._busy_seconds = 0.0  # This excludes waiting for admission or for the caller.
        self._task: asyncio.Task[End | OmnibusError] | None = None
        self._has_started = False
        self._is_on_offer = False
        self._stop_reason: OmnibusError | None = None

    @property
    def is_live(self) -> bool:
        return self._workload.is_live

    def stop(self, reason: OmnibusError) -> None:
        if self._stop_reason is None:  # A second cancellation would interrupt the job's clean-up.
            self._stop_reason = reason
            if self._task:
                self._task.cancel()

    def skip_clean_up(self) -> None:
        """Answer a stopped request now, though its job is still inside a call of the model."""
        if self._task:
            self._task.cancel()

    async def serve(self) -> None:
        current_workload.set(self._slot.workload)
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
        # These refer back to this session, and the cycles would keep the request in memory until the next
        # garbage collection.
        self._task = None
        del self._channel, self._slot

    async def _run_to_outcome(self) -> End | OmnibusError:
        outcome = await self._run_here()
        if isinstance(outcome, End) or self._has_started:
            return outcome
        # Another replica may have the room or the voice that this one lacks.
        if outcome.code == "overloaded" or (outcome.code != "internal" and not self._stop_reason):
            self._endpoint.admission.leave(self._slot)
            self._is_on_offer, self._stop_reason = True, None
            outcome = await self._run_stoppable(self._endpoint.replicas.offer(self._incoming, outcome))
            self._is_on_offer = False
        return outcome

    async def _run_here(self) -> End | OmnibusError:
        if self._stop_reason:
            return self._stop_reason
        try:
            fields = wire.unpack(self._incoming.request)
            envelope = validate_fields(Envelope, fields)
            request_id.set(envelope.request_id or self._incoming.request_id)
            caller.set(envelope.caller)
            is_retry.set(envelope.retry)
            return await self._run_stoppable(self._run_job(fields, envelope))
        except OmnibusError as error:
            return error
        except Exception as error:
            log.exception("A request failed.")
            message = f"The model failed on this request ({type(error).__name__}). See the worker's log."
            return OmnibusError("internal", message)

    async def _run_stoppable(self, work: Coroutine[None, None, End | OmnibusError]) -> End | OmnibusError:
        self._task = asyncio.create_task(work)
        try:
            outcome = await self._task
        except asyncio.CancelledError:
            if self._stop_reason is None:
                raise
            return self._stop_reason
        return _MOVED if self._stop_reason is _MOVED else outcome

    async def _run_job(self, fields: dict[str, object], envelope: Envelope) -> End:
        channel, slot = self._channel, self._slot
        service, admission = self._endpoint.service, self._endpoint.admission
        channel.window = envelope.window
        next_input = self._next_input if envelope.more else None
        slot.workload.caller, slot.evict, slot.is_uploading = envelope.caller or "", self.stop, envelope.parts
        slot.request_bytes = wire.MAX_REQUEST_BYTES if envelope.parts else len(self._incoming.request)
        try:
            admission.enter(slot, was_queued=self._incoming.waited is not None)
            if envelope.retry:  # The caller must learn that this worker had the request, even if it dies.
                await channel.confirm_caller()
            elif len(self._incoming.request) > wire.LARGE_REQUEST_BYTES:
                await channel.send_heartbeat()
            # A bad request is refused without queueing. A request in parts is received only after admission,
            # which bounds the memory that parts take.
            job = None if envelope.parts else await service.accept(fields, next_input)
            with self._endpoint.metrics.track_running(await self._wait_for_slot()):
                self._has_started = True
                if job is None:
                    job = await service.accept(await channel.receive_request(), next_input)
                    slot.request_bytes, slot.is_uploading = channel.received_bytes, False
                    await admission.wait(slot)
                elif envelope.more:
                    await channel.send(Ready())
                end = await self._relay(job)
        finally:
            admission.leave(slot)
        await channel.send(end)
        return end

    async def _wait_for_slot(self) -> float:
        """Wait for an admission slot, and return how many seconds the request was queued."""
        endpoint, slot = self._endpoint, self._slot
        endpoint.admission.enqueue(slot)
        if not slot.admitted.is_set():
            # A ticket could take the request back to a replica that cannot serve it.
            withdraw = None if self._incoming.unable else endpoint.tickets.offer(slot)
            try:
                with endpoint.metrics.queue_depth.track_inprogress():
                    await self._channel.send_heartbeat()
                    await endpoint.admission.wait(slot, may_move=endpoint.replicas.has_others)
            finally:
                if withdraw:
                    withdraw()
        elif self._incoming.waited is None:
            return 0.0
        await self._channel.confirm_caller()
        return time.monotonic() - self._playback.requested_at

    async def _hand_over(self, claim_inbox: str) -> None:
        """Send a queued or refused request to the replica that claimed it. An empty reply says no."""
        endpoint, slot, packed = self._endpoint, self._slot, b""
        is_queued = endpoint.admission.waiting.get(slot.control) is slot and slot.started_at is None
        if (is_queued or self._is_on_offer) and not self._stop_reason:
            waited = time.monotonic() - self._playback.requested_at if is_queued else None
            packed = self._incoming.pack(waited)
        if not 0 < len(packed) <= endpoint.broker.max_payload:
            return await endpoint.broker.publish(claim_inbox, b"")
        slot.ticket_taken = True
        self.stop(_MOVED)
        endpoint.admission.leave(slot)
        await endpoint.broker.publish(claim_inbox, packed)

    async def _next_input(self) -> Input:
        more = await self._channel.next_input()
        await self._endpoint.admission.wait(self._slot)
        return more

    async def _relay(self, job: Frames) -> End:
        resumed_at = time.monotonic()
        async with aclosing(job):
            async for frame in job:
                self._busy_seconds += time.monotonic() - resumed_at
                if isinstance(frame, End):
                    return frame
                seconds = 0.0
                if isinstance(frame, Audio) and (seconds := frame.seconds):
                    self._endpoint.metrics.observe_audio(self._playback, frame)
                    expect_audio(self._playback.seconds)  # Streamed input has no length in advance.
                    self._slot.underrun_at = self._playback.underrun_at or 0.0
                await self._channel.send(frame)
                self._playback.discount_backpressure(seconds, time.monotonic())
                await self._endpoint.admission.wait(self._slot)  # The job may have been paused or preempted.
                resumed_at = time.monotonic()
        raise RuntimeError("The job finished without an End frame.")
