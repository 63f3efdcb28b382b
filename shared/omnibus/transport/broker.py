"""Implements the connection to NATS, which callers and workers both use."""

import asyncio
import logging
import random
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from cachetools import TTLCache
from nats.aio.client import Client as NatsClient
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js import JetStreamContext

from nats import errors
from omnibus.errors import OmnibusError
from omnibus.protocol.wire import message_limit
from omnibus.transport.broker_url import BrokerUrl

if TYPE_CHECKING:
    from nats.aio.transport import TcpTransport

DEFAULT_URL = "nats://127.0.0.1:4222"
_RETRY_SECONDS = 0.25

log = logging.getLogger(__name__)


def is_no_responders(message: Msg) -> bool:
    """Return whether this is the broker's 503, which says that a message we sent had no subscriber."""
    return not message.data and (message.headers or {}).get("Status") == "503"


class _Connection(NatsClient):
    """Holds every use of nats-py's private names, for which it has no public equivalent.

    pyproject.toml pins the version, and tests/e2e/test_nats_py.py fails if one of them stops working.
    """

    @property
    def clustered(self) -> bool:
        # The public `discovered_servers` is empty when the URL lists every node, or none advertises itself.
        return "cluster" in self._server_info

    def reconnect_for_ever(self) -> None:
        """Turn reconnection on. Given to `connect`, these options would retry the first attempt for ever."""
        self.options.update(
            allow_reconnect=True,
            dont_randomize=False,
            max_reconnect_attempts=-1,
            reconnect_time_wait=_RETRY_SECONDS,
        )

    async def _attempt_reconnect(self) -> None:
        """Abort the socket first. nats-py waits for it to be flushed, which a frozen broker never allows."""
        if writer := cast("TcpTransport", self._transport)._io_writer:
            writer.transport.abort()
        await super()._attempt_reconnect()

    async def _process_msg(self, *args: Any, **kwargs: Any) -> None:
        """Drop an undecodable message, which any publisher can send and which ends nats-py's read loop."""
        try:
            await super()._process_msg(*args, **kwargs)
        except (ValueError, IndexError) as error:
            log.warning("Dropped a message with a malformed subject or header (%s).", type(error).__name__)


class Broker:
    """The connection reconnects for ever. Its calls fail at once while it is disconnected."""

    def __init__(self, url: str) -> None:
        self.url = url  # This may hold a password.
        self._url = BrokerUrl.parse(url)
        self.id = secrets.token_hex(8)  # This is the caller of a request that names no other.
        self.on_outage: Callable[[], None] = lambda: None
        self._nats = _Connection()
        self.address = ",".join(self._url.servers)  # This has no credentials, so messages may show it.
        self._denied_subjects: TTLCache[str, bool] = TTLCache(1024, ttl=1)
        self.outages = 0
        # A large message holds this until a worker acknowledges it. More of them in flight would delay the
        # pings and the credits that share the connection.
        self.uploads = asyncio.Semaphore(2)

    @property
    def connected(self) -> bool:
        return self._nats.is_connected

    @property
    def closed(self) -> bool:
        """Return whether `close` was called, or the broker has rejected this connection for good."""
        return self._nats.is_closed

    @property
    def replicas(self) -> int:
        """Return how many brokers should keep a copy of each stream."""
        return self._url.replicas or (3 if self._nats.clustered else 1)

    @property
    def max_payload(self) -> int:
        return self._nats.max_payload

    @property
    def message_limit(self) -> int:
        return message_limit(self._nats.max_payload)

    def unavailable(self) -> OmnibusError:
        return OmnibusError("broker_unavailable", f"The NATS broker at {self.address} is not reachable.")

    def check_permitted(self, *subjects: str) -> None:
        """Raise `forbidden` if the broker has just denied access to any of the subjects.

        The broker reports a permissions violation out of band, so whoever waits for a reply must poll this.
        """
        for subject in subjects:
            if subject.lower() in self._denied_subjects:
                raise OmnibusError("forbidden", f"The broker does not let this user use {subject}.")

    async def connect(self) -> None:
        """Connect to any of the servers. nats-py alone would give up at the first one that is frozen."""
        servers = random.sample(self._url.servers, len(self._url.servers))
        for first in range(len(servers)):
            try:
                self._nats = await self._connect(servers[first:] + servers[:first])
                return
            except (OSError, ValueError, errors.Error) as error:
                cause = f" ({error})" if isinstance(error, errors.Error | ValueError) else ""
        raise OmnibusError("broker_unavailable", f"Cannot connect to a NATS broker at {self.address}{cause}.")

    async def _connect(self, servers: list[str]) -> _Connection:
        nats = _Connection()
        try:
            await nats.connect(
                servers,
                **self._url.settings,
                allow_reconnect=False,
                dont_randomize=True,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                ping_interval=2,
                # With no buffer, nothing stale is replayed after an outage. Also, `publish` never waits for a
                # flush, during which nats-py would swallow a task's cancellation.
                pending_size=0,
                error_cb=self._on_error,
                disconnected_cb=self._on_disconnect,
            )
        except BaseException:
            with suppress(OSError):
                await nats.close()
            raise
        nats.reconnect_for_ever()
        return nats

    async def connect_when_up(self, quietly: bool = False) -> None:
        """Retry until connected, since a gateway or a worker may start before its broker.

        Whoever has just started the broker waits `quietly`, and tries more often.
        """
        last_logged = ""
        while not self.connected:
            try:
                await self.connect()
            except OmnibusError as error:
                if error.message != last_logged and not quietly:
                    log.warning("%s Trying until it answers.", last_logged := error.message)
                await asyncio.sleep(_RETRY_SECONDS / 10 if quietly else _RETRY_SECONDS)

    async def close(self) -> None:
        await self._nats.close()

    def jetstream(self) -> JetStreamContext:
        if not self.connected:
            raise self.unavailable()
        return self._nats.jetstream(timeout=2)

    def new_inbox(self) -> str:
        return self._nats.new_inbox()

    async def publish(self, subject: str, data: bytes, reply: str = "") -> None:
        if not self.connected:
            raise self.unavailable()
        if len(data) > self._nats.max_payload:
            raise OmnibusError(
                "too_large", f"The broker takes messages of up to {self._nats.max_payload} bytes."
            )
        await self._nats.publish(subject, data, reply)

    async def subscribe(
        self, subject: str, receive: Callable[[Msg], Awaitable[None]], queue: str = ""
    ) -> Subscription:
        if not self.connected:
            raise self.unavailable()
        return await self._nats.subscribe(subject, queue, receive)

    async def unsubscribe(self, subscription: Subscription) -> None:
        if not self.closed:
            await subscription.unsubscribe()

    async def flush(self) -> None:
        """Return once the broker has received all that was sent so far, subscriptions included."""
        try:
            await self._nats.flush()
        except errors.Error:
            raise self.unavailable() from None

    async def drain(self, subscription: Subscription) -> None:
        """Unsubscribe, but still receive what the broker has already sent."""
        with suppress(errors.Error):  # The broker may be unreachable.
            await subscription.drain()  # type: ignore[no-untyped-call]

    async def _on_error(self, error: Exception) -> None:
        if violation := re.search(r'permissions violation for \w+ to "(.*?)"', str(error)):
            self._denied_subjects[violation[1]] = True
        if self.connected and not isinstance(error, errors.UnexpectedEOF):
            log.warning("NATS: %r", error)

    async def _on_disconnect(self) -> None:
        self.outages += 1
        if self._nats.is_reconnecting:
            log.warning("Lost the broker at %s; reconnecting.", self.address)
        self.on_outage()
