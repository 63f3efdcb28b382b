"""Reads and writes the keys of the voices' KV bucket, and keeps its failures away from other requests."""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from nats.js import JetStreamContext
from nats.js import errors as store_errors
from nats.js.api import DiscardPolicy, StreamConfig

from nats import errors as nats_errors
from omnibus.errors import OmnibusError
from omnibus.transport.broker import Broker
from omnibus.voice_disk import StoreDisk

# A cluster that has lost a node answers nothing while it elects a leader. A single broker has no elections.
_ELECTION_SECONDS, _SINGLE_BROKER_SECONDS = 15, 5
_CONNECT_SECONDS = 2
# These are JetStream's error codes.
_NO_LEADER, _NO_JETSTREAM = (10005, 10008, 10009), (None, 10039, 10076)
_WRONG_LAST_SEQUENCE = (10071, 10164)
# Old values are removed only by rollup, as `KeyValue.purge` does. The other ways lose voices under faults, as
# docs/voice-store.md explains.
_ROLLUP_HEADER, _PURGE_HEADER = {"Nats-Rollup": "sub"}, {"KV-Operation": "PURGE"}
_HISTORY = 64  # Rollups keep a key far below this limit.
# Every write needs this much room for the broker's own files. Data leaves more, so that deleting still works.
_OVERHEAD_BYTES, _RESERVED_BYTES = 256 * 1024, 2 * 1024 * 1024
_DISK_FULL = "its disk is full. Free some space"

ResultT = TypeVar("ResultT")


class StoreError(OmnibusError):
    """The broker is reachable, but its store of voices has failed."""

    def __init__(self, cause: str) -> None:
        super().__init__("broker_unavailable", f"The broker cannot keep voices: {cause}.")


class StoreUnavailableError(StoreError):
    """The broker has no JetStream, so it cannot store voices."""


class StoreStuckError(StoreError):
    """The store does not answer. After one failed write, nats-server 2.9 and 2.15 stay so until a restart."""


class _StoreConnection(Broker):
    """A second connection, which opens on first use and closes after the first one.

    The broker reads nothing more from a connection whose request to the store hangs. On the first connection,
    that would cut every stream.
    """

    def __init__(self, first: Broker) -> None:
        super().__init__(first.url)
        self._first = first
        self._task: asyncio.Task[None] | None = None

    async def wait_until_open(self) -> None:
        if not self._first.connected:
            raise self._first.unavailable()
        if self.connected:
            return
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._stay_open(), context=contextvars.Context())
        async with asyncio.timeout(_CONNECT_SECONDS):
            while not self.connected:  # noqa: ASYNC110 (A reconnection sets no event.)
                await asyncio.sleep(0.002)

    async def _stay_open(self) -> None:
        try:
            await self.connect_when_up()
            while not (self.closed or self._first.closed):  # noqa: ASYNC110 (Nor does closing.)
                await asyncio.sleep(1)
        finally:
            if self.connected:
                with suppress(TimeoutError, OSError):  # A broker that hangs takes no more data.
                    await asyncio.wait_for(self.close(), _CONNECT_SECONDS)


class Bucket:
    """Reads and writes the keys of a KV bucket as messages of its stream. Use it within `run`.

    nats-py's `key_value` would cost a round trip for each lookup, fail until the bucket exists, and allow
    direct gets, which a replica that lags may answer.
    """

    def __init__(self, broker: Broker, name: str, store_dir: Path | None) -> None:
        self.stream, self.prefix = f"KV_{name}", f"$KV.{name}."
        self._broker = broker
        self._connection = _StoreConnection(broker)
        self._disk = StoreDisk(store_dir, self.stream) if store_dir else None
        self._write_lock = asyncio.Lock()
        self.write_failed = False

    @property
    def jetstream(self) -> JetStreamContext:
        if not self._connection.connected:
            raise TimeoutError
        return self._connection.jetstream()

    async def run(self, operation: Callable[[], Awaitable[ResultT]]) -> ResultT:
        """Run an operation, and retry it during a leader election or a reconnection.

        The operation must be safe to repeat, since an attempt that seemed to fail may have been applied.
        """
        deadline = time.monotonic() + (
            _ELECTION_SECONDS if self._broker.replicas > 1 else _SINGLE_BROKER_SECONDS
        )
        while True:
            try:
                await self._connection.wait_until_open()
                return await operation()
            except (nats_errors.Error, OSError) as error:
                self._connection.check_permitted(f"$JS.API.STREAM.MSG.GET.{self.stream}")
                if not _is_transient(error) or time.monotonic() > deadline:
                    raise _to_store_error(error) from None
            await asyncio.sleep(0.25)

    async def get(self, key: str) -> tuple[bytes | None, int]:
        """Return a key's value and its revision. The value of a missing or deleted key is None."""
        try:
            message = await self.jetstream.get_msg(self.stream, subject=self.prefix + key)
        except store_errors.NotFoundError:
            return None, 0
        deleted = (message.headers or {}).get("KV-Operation") in ("DEL", "PURGE")
        return None if deleted else message.data or b"", message.seq or 0

    async def count_entries(self, pattern: str) -> dict[str, int]:
        """Return how many values and deletion markers each matching key has."""
        with suppress(store_errors.NotFoundError):
            info = await self.jetstream.stream_info(self.stream, self.prefix + pattern)
            counts = info.state.subjects or {}
            return {subject.removeprefix(self.prefix): count for subject, count in counts.items()}
        return {}

    async def put(self, key: str, value: bytes) -> None:
        async with self._writing(len(value)):
            await self.jetstream.publish(self.prefix + key, value)

    async def replace(self, key: str, value: bytes | None, revision: int | None = None) -> bool:
        """Replace all of a key's values, or delete them. Return False if it is no longer at `revision`."""
        headers = _ROLLUP_HEADER | (_PURGE_HEADER if value is None else {})
        if revision is not None:
            headers["Nats-Expected-Last-Subject-Sequence"] = str(revision)
        async with self._writing():
            try:
                await self.jetstream.publish(self.prefix + key, value or b"", headers=headers)
            except store_errors.APIError as error:
                if error.err_code in _WRONG_LAST_SEQUENCE:
                    return False
                raise
        return True

    async def ensure(self) -> StreamConfig:
        """Create the bucket unless it exists, and raise a short history. A missing bucket reads as empty."""
        try:
            config = (await self.jetstream.stream_info(self.stream)).config
        except store_errors.NotFoundError:
            async with self._writing():
                created = await self.jetstream.add_stream(
                    name=self.stream,
                    subjects=[f"{self.prefix}>"],
                    max_msgs_per_subject=_HISTORY,
                    deny_delete=True,
                    discard=DiscardPolicy.NEW,
                    allow_rollup_hdrs=True,
                    num_replicas=self._broker.replicas,
                )
            await self.sync()
            return created.config
        if 0 < (config.max_msgs_per_subject or 0) < _HISTORY:
            return await self.update(config.evolve(max_msgs_per_subject=_HISTORY))
        return config

    async def update(self, config: StreamConfig) -> StreamConfig:
        async with self._writing():
            updated = await self.jetstream.update_stream(config)
        await self.sync()
        return updated.config

    async def sync(self) -> None:
        """Put every acknowledged write on disk, if the broker's folder is known."""
        if self._disk:
            await asyncio.to_thread(self._disk.sync)

    async def check_room(self, data_bytes: int = 0) -> None:
        needed = data_bytes + _RESERVED_BYTES if data_bytes else _OVERHEAD_BYTES
        if self._disk and not await asyncio.to_thread(self._disk.has_room, needed):
            raise StoreError(_DISK_FULL)

    @asynccontextmanager
    async def _writing(self, data_bytes: int = 0) -> AsyncIterator[None]:
        async with self._write_lock:  # Otherwise several writes would count on the same room.
            await self.check_room(data_bytes)
            try:
                yield
            except (nats_errors.Error, TimeoutError):
                self.write_failed = True
                raise


def _is_transient(error: Exception) -> bool:
    if isinstance(error, store_errors.APIError):
        return error.err_code in _NO_LEADER
    return isinstance(error, TimeoutError | store_errors.NoStreamResponseError)


def _to_store_error(error: Exception) -> StoreError:
    if isinstance(error, TimeoutError):
        return StoreStuckError(
            "its store does not answer, as happens after a write to a full disk. "
            "Free some space, and restart the broker if that is not enough"
        )
    if isinstance(error, store_errors.ServiceUnavailableError) and error.err_code in _NO_JETSTREAM:
        return StoreUnavailableError(error.description or "start nats-server with --jetstream")
    cause = getattr(error, "description", None) or getattr(error, "strerror", None) or repr(error)
    return StoreError(_DISK_FULL if "no space left" in cause.lower() else cause)
