"""What the gateway counts, and GET /metrics."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from litestar import Response, get
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.parser import text_string_to_metric_families

from omnibus import Client, OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.subjects import metrics_subject
from omnibus_gateway.middleware.auth import UNCOUNTED

_GATHER_SECONDS = 0.3

disable_created_metrics()  # type: ignore[no-untyped-call]
_REGISTRY = CollectorRegistry()
ProcessCollector(namespace="omnibus_gateway", registry=_REGISTRY)

REQUESTS = Counter("omnibus_http_requests", "Responses and sockets", ("route", "status"), registry=_REGISTRY)
UNDER_WAY = Gauge("omnibus_http_requests_under_way", "Responses and sockets now open", registry=_REGISTRY)
FIRST_BYTE = Histogram(
    "omnibus_http_first_byte_seconds",
    "To the status line of a 200, which a stream sends with its first output",
    ("route",),
    registry=_REGISTRY,
)
FAILED_CALLS = Counter(
    "omnibus_gateway_errors",
    "Calls to workers that failed, also those that no worker lived to count",
    ("model", "stage", "code"),
    registry=_REGISTRY,
)
_CONNECTED = Gauge("omnibus_broker_connected", "1 while this gateway has a broker", registry=_REGISTRY)


@dataclass
class _Families:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


@get("/metrics", summary="Prometheus metrics: this gateway's, and every worker's", opt=UNCOUNTED)
async def metrics(client: Client, only: Literal["gateway", "workers"] | None = None) -> Response[bytes]:
    _CONNECTED.set(client.broker.connected)
    replies = []
    if only != "gateway":
        with suppress(OmnibusError):  # the gateway's own matter most when the broker is away
            replies = await client.gather(metrics_subject(client.namespace), _GATHER_SECONDS)
    text = await asyncio.to_thread(_exposition, replies, only != "workers")
    return Response(text, media_type="text/plain; version=0.0.4")


def _exposition(replies: list[bytes], with_own: bool) -> bytes:
    merged: dict[str, Metric] = {}
    for reply in replies:
        with suppress(OmnibusError, LookupError, ValueError, TypeError):  # not a worker's
            fields = wire.unpack(reply)
            for family in list(text_string_to_metric_families(fields["text"])):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(
                        sample.name, sample.labels | {"worker": str(fields["worker"])}, sample.value
                    )
    return generate_latest(_Families([*(_REGISTRY.collect() if with_own else ()), *merged.values()]))
