"""Defines the gateway's own Prometheus metrics."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(namespace="omnibus_gateway", registry=REGISTRY)

REQUESTS = Counter("omnibus_http_requests", "Responses and sockets", ("route", "status"), registry=REGISTRY)
IN_FLIGHT = Gauge("omnibus_http_requests_under_way", "Responses and sockets now open", registry=REGISTRY)
FIRST_BYTE = Histogram(
    "omnibus_http_first_byte_seconds",
    "To the status line of a 200, which a stream sends with its first output",
    ("route",),
    registry=REGISTRY,
)
FAILED_CALLS = Counter(
    "omnibus_gateway_errors",
    "Calls to workers that failed, also those that no worker lived to count",
    ("model", "stage", "code"),
    registry=REGISTRY,
)
BROKER_CONNECTED = Gauge("omnibus_broker_connected", "1 while this gateway has a broker", registry=REGISTRY)
