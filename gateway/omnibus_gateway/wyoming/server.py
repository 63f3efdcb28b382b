"""Listens for Wyoming connections. The library's own server can neither limit nor drain them."""

import asyncio
import logging
import secrets
import signal
from collections.abc import Callable

from omnibus import Client, OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.callers import caller
from omnibus.transport.ports import listen
from omnibus_gateway.connections import is_loopback, limit_unsent_bytes
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.media import MediaFetcher
from omnibus_gateway.dispatch.routing import ModelRouting, connect_and_follow_reloads
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher
from omnibus_gateway.policy import Policy
from omnibus_gateway.wyoming.events import MAX_PART_BYTES
from omnibus_gateway.wyoming.models import Models
from omnibus_gateway.wyoming.session import Session

MAX_CONNECTIONS = 64

log = logging.getLogger(__name__)


async def run_wyoming(client: Client, read_routing: Callable[[], ModelRouting], host: str, port: int) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in flight."""
    routing = read_routing()
    listener = listen(host, port, "--port")
    limit_unsent_bytes(listener)
    if not is_loopback(listener):
        log.warning(
            "Warning: Wyoming has no keys, and the gateway's do not apply to it. Anyone who reaches port %d "
            "can use the speech models, the transcribers and every voice. Let only Home Assistant reach it.",
            port,
        )
    catalog = Catalog(client, routing)
    dispatcher, models = SpeechDispatcher(client, catalog, MediaFetcher(Policy())), Models(client, catalog)
    sessions: dict[Session, asyncio.Task[None]] = {}

    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.transport.set_write_buffer_limits(0)  # What has been sent has then left this process.
        caller.set(f"conn_{secrets.token_hex(12)}")
        session, task = Session(reader, writer, dispatcher, models), asyncio.current_task()
        assert task
        try:
            if len(sessions) >= MAX_CONNECTIONS:
                message = f"The server is full, with {MAX_CONNECTIONS} connections. Try again."
                return await session.fail(OmnibusError("overloaded", message))
            sessions[session] = task
            await session.run()
        finally:
            sessions.pop(session, None)
            writer.transport.abort()  # `close` would wait for ever for a client that does not read.

    stopping = asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, stopping.set)
    client.broker.on_outage = lambda: stopping.set() if client.broker.closed else None
    connecting = asyncio.create_task(connect_and_follow_reloads(client, routing, read_routing))
    # Wait briefly, so that the first requests find the broker connected if it is up.
    await asyncio.wait([connecting], timeout=1)
    server = await asyncio.start_server(serve_connection, sock=listener, limit=MAX_PART_BYTES)
    log.info("Listening for Wyoming on port %d", port)
    await stopping.wait()
    server.close()
    for session in sessions:
        session.stop()
    if sessions:
        await asyncio.wait(sessions.values(), timeout=wire.DRAIN_SECONDS)
    if client.broker.closed:
        raise client.broker.unavailable()
