"""Runs the gateway on uvicorn."""

import asyncio
import ctypes
import gc
import logging
import platform
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import uvicorn

from omnibus import Client
from omnibus.protocol.wire import DRAIN_SECONDS
from omnibus.transport.ports import listen
from omnibus_gateway.app import create_app
from omnibus_gateway.client_secrets import ClientSecrets
from omnibus_gateway.connections import Connections, is_loopback, limit_unsent_bytes, raise_open_files_limit
from omnibus_gateway.dispatch.routing import ModelRouting, connect_and_follow_reloads
from omnibus_gateway.dispatch.whole_replies import share_audio_limit
from omnibus_gateway.middleware.callers import name_callers
from omnibus_gateway.middleware.client_secrets import redeem_client_secrets
from omnibus_gateway.middleware.connection_limits import admit_connections
from omnibus_gateway.middleware.logging import log_requests
from omnibus_gateway.middleware.origins import check_origins
from omnibus_gateway.policy import Policy
from omnibus_gateway.protocols import HttpProtocol, SocketProtocol

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
MAX_SOCKET_MESSAGE_BYTES = 4 * 1024 * 1024

log = logging.getLogger(__name__)


async def run_gateway(
    client: Client, read_routing: Callable[[], ModelRouting], policy: Policy, host: str, port: int
) -> None:
    """Serve until SIGTERM or SIGINT, then finish the responses in flight. Without a broker, answer 503."""
    routing = read_routing()
    listener = listen(host, port, "--port")
    limit_unsent_bytes(listener)
    if not policy.keys and not is_loopback(listener):
        log.warning(
            "Warning: the gateway is open to the network with no API key, so anyone who reaches it can use "
            "the models and change the voices. Set --api-key, or OMNIBUS_API_KEY."
        )
    connections = Connections(raise_open_files_limit())
    client_secrets = ClientSecrets(policy.keys)
    app = share_audio_limit(create_app(client, routing, policy, client_secrets))
    app = name_callers(app, policy.keys)
    app = admit_connections(app, connections, policy.keys)
    app = redeem_client_secrets(app, client_secrets, policy.keys)
    config = uvicorn.Config(
        log_requests(check_origins(app, policy)),
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,  # A caller is known by its connection, and a header must not change that.
        http=cast("Any", partial(HttpProtocol, connections)),
        ws=cast("Any", partial(SocketProtocol, connections)),
        ws_max_size=MAX_SOCKET_MESSAGE_BYTES,
        ws_ping_timeout=None,  # A client that reads at playback speed gets our ping late, behind the audio.
        ws_per_message_deflate=False,  # Deflate would compress audio on the event loop.
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc keeps freed memory, in an arena for each encoder thread and after large buffers.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
    # A full garbage collection pauses every stream (0.1 s with 500 streams), and frees almost nothing.
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 300)

    def exit_if_broker_closed() -> None:
        server.should_exit |= client.broker.closed

    client.broker.on_outage = exit_if_broker_closed
    connecting = asyncio.create_task(connect_and_follow_reloads(client, routing, read_routing))
    # Wait briefly, so that the first requests find the broker connected if it is up.
    await asyncio.wait([connecting], timeout=1)
    log.info("Listening on port %d", listener.getsockname()[1])
    deadlines = asyncio.create_task(connections.enforce_deadlines())
    await server.serve([listener])
    deadlines.cancel()
    if client.broker.closed:
        raise client.broker.unavailable()
