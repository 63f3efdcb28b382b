"""Defines a worker's Prometheus metrics. Gateways collect them over NATS for their /metrics."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from statistics import median

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from omnibus.errors import HTTP_STATUS
from omnibus.playback import Playback
from omnibus.protocol.cards import Record
from omnibus.protocol.frames import Audio

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(namespace="omnibus_worker", registry=REGISTRY)

_LABELS = ("model", "stage")
_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


def _histogram(name: str, description: str, buckets: tuple[float, ...] = _SECONDS_BUCKETS) -> Histogram:
    return Histogram(f"omnibus_{name}", description, _LABELS, registry=REGISTRY, buckets=buckets)


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"omnibus_{name}", description, (*_LABELS, *labels), registry=REGISTRY)


_FIRST_AUDIO = _histogram("first_audio_seconds", "From a request's arrival to its first audible sample")
_REAL_TIME = _histogram(
    "real_time_factor",
    "Seconds of work for a second of audio",
    (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 2, 5),
)
_QUEUE_WAIT = _histogram("queue_wait_seconds", "How long a request was held, on any replica")
_DURATION = _histogram("request_seconds", "From a request's arrival to its end")
_BATCH_SIZE = _histogram("batch_size", "Requests in one call of the model", (1, 2, 4, 8, 16, 32, 64, 128))
_REQUESTS = _counter("requests", "Requests that have ended, in any way")
_ERRORS = _counter("errors", "Requests that have ended in an error", "code")
_GAPS = _counter("playback_gaps", "Times that a listener would have run dry")
_AUDIO = _counter("audio_seconds", "Audio made")
_MOVED = _counter("moved_requests", "Held requests handed to another replica")
_QUEUE_DEPTH = Gauge("omnibus_queue_depth", "Requests held now", _LABELS, registry=REGISTRY)
_RUNNING = Gauge("omnibus_running_requests", "Requests running now", _LABELS, registry=REGISTRY)

# The scheduler knows no model, so it finds a job's batch-size histogram here.
batch_sizes: ContextVar[Histogram | None] = ContextVar("batch_sizes", default=None)

log = logging.getLogger(__name__)


class StageMetrics:
    """Holds the metrics of one model in one stage."""

    def __init__(self, model: str, stage: str) -> None:
        self.stats = Record()
        self._labels = (model, stage)
        self._first_audio_times: deque[float] = deque(maxlen=15)
        self.batch_sizes = _BATCH_SIZE.labels(model, stage)
        self.queue_depth = _QUEUE_DEPTH.labels(model, stage)
        self._running = _RUNNING.labels(model, stage)
        for counter in (_REQUESTS, _GAPS):  # Starting at zero makes the first event show as an increase.
            counter.labels(model, stage)
        _ERRORS.labels(model, stage, "internal")

    @contextmanager
    def track_running(self, waited: float) -> Iterator[None]:
        _QUEUE_WAIT.labels(*self._labels).observe(waited)
        with self._running.track_inprogress():
            yield

    def observe_audio(self, playback: Playback, audio: Audio) -> None:
        """Record first audio and playback gaps as they happen, since a stream may last an hour."""
        is_first, gaps = playback.first_audio is None, playback.gaps
        playback.add_audio(audio.samples, audio.sample_rate, time.monotonic())
        if is_first and playback.first_audio is not None:
            _FIRST_AUDIO.labels(*self._labels).observe(playback.first_audio)
            self._first_audio_times.append(playback.first_audio)
            self.stats.first_audio = round(median(self._first_audio_times), 4)
        if playback.gaps > gaps:
            _GAPS.labels(*self._labels).inc()

    def observe_move(self) -> None:
        _MOVED.labels(*self._labels).inc()
        self._log("moved", {})

    def observe_end(self, outcome: str, playback: Playback, busy_seconds: float) -> None:
        """Record a finished request.

        `outcome` is a finish reason or an error code. It is never a message, which may quote the request.
        """
        seconds = time.monotonic() - playback.requested_at
        _REQUESTS.labels(*self._labels).inc()
        _DURATION.labels(*self._labels).observe(seconds)
        self.stats.requests += 1
        if outcome in HTTP_STATUS:
            _ERRORS.labels(*self._labels, outcome).inc()
            self.stats.failures += HTTP_STATUS[outcome] >= 500 or outcome == "overloaded"
        elif playback.seconds:
            _REAL_TIME.labels(*self._labels).observe(busy_seconds / playback.seconds)
        measurements = {"seconds": seconds}
        if playback.first_audio is not None:
            measurements["first_audio"] = playback.first_audio
        if playback.seconds:
            _AUDIO.labels(*self._labels).inc(playback.seconds)
            measurements |= {"audio": playback.seconds, "gaps": playback.gaps}
        self._log(outcome, measurements)

    def _log(self, outcome: str, measurements: dict[str, float]) -> None:
        fields = dict(zip(_LABELS, self._labels, strict=True)) | {"outcome": outcome}
        log.info("Request", extra={"fields": fields | {key: round(n, 3) for key, n in measurements.items()}})
