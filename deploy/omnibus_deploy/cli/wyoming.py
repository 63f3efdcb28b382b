"""`omnibus wyoming` serves a stack to Home Assistant."""

from functools import partial
from typing import Annotated

import uvloop

from omnibus import Client
from omnibus.protocol.subjects import DEFAULT_NAMESPACE
from omnibus.transport.broker import DEFAULT_URL
from omnibus_deploy import heap, logs
from omnibus_deploy.cli import flags
from omnibus_deploy.cli.gateway import load_routing


def wyoming(
    nats: flags.Nats = DEFAULT_URL,
    namespace: flags.Namespace = DEFAULT_NAMESPACE,
    # These have variables of their own, so that opening the gateway, which has keys, does not open this.
    host: Annotated[
        str, flags.flag("host", "The address to listen on. There are no keys.", envvar="OMNIBUS_WYOMING_HOST")
    ] = "127.0.0.1",
    port: Annotated[
        int, flags.flag("port", "The port to listen on.", envvar="OMNIBUS_WYOMING_PORT", min=1, max=65535)
    ] = 10300,
    stack: flags.StackFile = None,
    log_format: flags.Logs = logs.LogFormat.text,
    log_level: flags.Level = logs.LogLevel.info,
) -> None:
    """Serve the voices and the transcribers to Home Assistant, over the Wyoming protocol."""
    with heap.importing():
        from omnibus_gateway.wyoming.server import run_wyoming

    logs.set_up(log_format, log_level, serving=True)
    uvloop.run(run_wyoming(Client(nats, namespace), partial(load_routing, stack), host, port))
