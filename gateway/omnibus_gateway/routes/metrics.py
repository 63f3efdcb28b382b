"""Serves GET /metrics, which merges the gateway's metrics with every worker's."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from litestar import Response, get
from prometheus_client import (
    Metric,
    generate_latest,
)
from prometheus_client.parser import text_string_to_metric_families

from omnibus import Client, OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.subjects import metrics_subject
from omnibus_gateway.metrics import BROKER_CONNECTED, REGISTRY
from omnibus_gateway.middleware.auth import UNCOUNTED

_GATHER_SECONDS = 0.3


@dataclass
class _StaticCollector:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


@get("/metrics", summary="Prometheus metrics: this gateway's, and every worker's", opt=UNCOUNTED)
async def metrics(client: Client, only: Literal["gateway", "workers"] | None = None) -> Response[bytes]:
    BROKER_CONNECTED.set(client.broker.connected)
    replies = []
    if only != "gateway":
        with suppress(OmnibusError):  # The gateway's own metrics matter most when the broker is down.
            replies = await client.gather(metrics_subject(client.namespace), _GATHER_SECONDS)
    text = await asyncio.to_thread(_render_metrics, replies, only != "workers")
    return Response(text, media_type="text/plain; version=0.0.4")


def _render_metrics(replies: list[bytes], include_gateway: bool) -> bytes:
    merged: dict[str, Metric] = {}
    for reply in replies:
        with suppress(OmnibusError, LookupError, ValueError, TypeError):  # Skip a malformed reply.
            fields = wire.unpack_reply(reply)
            for family in list(text_string_to_metric_families(fields["text"])):
                metric = merged.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                for sample in family.samples:
                    metric.add_sample(
                        sample.name, sample.labels | {"worker": str(fields["worker"])}, sample.value
                    )
    return generate_latest(
        _StaticCollector([*(REGISTRY.collect() if include_gateway else ()), *merged.values()])
    )
