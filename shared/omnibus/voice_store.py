"""Stores uploaded voices in a NATS KV bucket. docs/voice-store.md describes the stored format.

A write stores a voice's chunks under a new generation, and then a manifest that points at them. Swapping the
manifest is the only step that changes what readers see.
"""

import asyncio
import base64
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from nats.js import JetStreamContext
from nats.js import errors as store_errors
from nats.js.api import DiscardPolicy, StreamConfig
from pydantic import ValidationError

from nats import errors as nats_errors
from omnibus.errors import OmnibusError, quote_text
from omnibus.protocol.requests.voices import MAX_NAME_CHARACTERS, VoiceInfo, fold_name
from omnibus.transport.broker import Broker

FORMAT_VERSION = 1
_WRITE_SECONDS = 60
# This is far longer than a write may take, so a sweep never meets one in progress, even with clock skew.
ORPHAN_SECONDS = 600
# A cluster that has lost a node answers nothing while it elects a leader.
_ELECTION_SECONDS = 15
# These are JetStream's error codes.
_NO_LEADER, _NO_JETSTREAM = (10005, 10008, 10009), (None, 10039, 10076)
_WRONG_LAST_SEQUENCE = (10071, 10164)
# Old values are removed only by rollup, as `KeyValue.purge` does. The other ways lose voices under faults, as
# docs/voice-store.md explains.
_ROLLUP_HEADER, _PURGE_HEADER = {"Nats-Rollup": "sub"}, {"KV-Operation": "PURGE"}

ResultT = TypeVar("ResultT")
Check = Callable[[], Awaitable[None]]


async def _no_check() -> None:
    pass


class Manifest(VoiceInfo):
    version: int = FORMAT_VERSION
    generation: str
    chunks: int
    sha256: str

    def chunk_keys(self, token: str) -> list[str]:
        return [f"chunk.{token}.{self.generation}.{number}" for number in range(self.chunks)]

    @property
    def info(self) -> VoiceInfo:
        return VoiceInfo.model_construct(**{name: getattr(self, name) for name in VoiceInfo.model_fields})


@dataclass
class _ManifestCache:
    """Holds the manifests in the bucket's stream, up to the sequence number `seq`."""

    created: object = None
    seq: int = 0
    voices: dict[str, Manifest | None] = field(default_factory=dict)  # A deleted voice is None.


@dataclass(frozen=True)
class _Bucket:
    """Reads and writes the keys of a KV bucket as messages of its stream.

    nats-py's `key_value` would cost a round trip for each lookup, fail until the bucket exists, and allow
    direct gets, which a replica that lags may answer.
    """

    jetstream: JetStreamContext
    stream: str
    prefix: str

    async def get(self, key: str) -> tuple[bytes | None, int]:
        """Return a key's value and its revision. The value of a missing or deleted key is None."""
        try:
            message = await self.jetstream.get_msg(self.stream, subject=self.prefix + key)
        except store_errors.NotFoundError:
            return None, 0
        deleted = (message.headers or {}).get("KV-Operation") in ("DEL", "PURGE")
        return None if deleted else message.data or b"", message.seq or 0

    async def put(self, key: str, value: bytes) -> None:
        await self.jetstream.publish(self.prefix + key, value)

    async def purge(self, key: str) -> None:
        await self.jetstream.publish(self.prefix + key, headers=_PURGE_HEADER | _ROLLUP_HEADER)


class VoiceStore:
    """Reads and writes uploaded voices. Any process may read, but only the `voices` service writes."""

    def __init__(self, broker: Broker, namespace: str) -> None:
        self._broker = broker
        self._name = f"{namespace}-voices"
        self._stream, self._prefix = f"KV_{self._name}", f"$KV.{self._name}."
        self._cache = _ManifestCache()
        self._purged_keys: set[str] = set()  # A sweep has found that these keys hold only a purge marker.
        self._cache_lock = asyncio.Lock()

    async def find(self, name: str) -> Manifest | None:
        """Read a voice's manifest from the broker. A watch could lag for many seconds after a restart."""
        if not 0 < len(fold_name(name)) <= 3 * MAX_NAME_CHARACTERS or len(name.strip()) > MAX_NAME_CHARACTERS:
            return None
        return (await self._with_retries(lambda bucket: _read_manifest(bucket, _name_token(name))))[0]

    async def read(self, name: str) -> tuple[Manifest, bytes] | None:
        failed_generation = None
        while manifest := await self.find(name):
            if manifest.generation == failed_generation:
                raise OmnibusError(
                    "internal", f"The stored voice {quote_text(name)} is damaged. Upload it again."
                )
            failed_generation = manifest.generation
            # A chunk is missing if the voice has just been replaced. The loop then finds the new manifest.
            data = await self._with_retries(partial(_read_chunks, _name_token(name), manifest))
            if await asyncio.to_thread(_digest, data) == manifest.sha256:
                return manifest, data
        return None

    async def manifests(self) -> list[Manifest]:
        """List the voices by reading the changes from the stream's leader. A watch may lag or miss some."""

        async def catch_up(_: _Bucket) -> list[Manifest]:
            jetstream, pattern = self._broker.jetstream(), f"{self._prefix}voice.*"
            try:
                info = await jetstream.stream_info(self._stream, pattern)
            except store_errors.NotFoundError:
                return []
            if info.created != self._cache.created or info.state.last_seq < self._cache.seq:
                self._cache = _ManifestCache(info.created)
            cache = self._cache
            cache.voices = {
                key: manifest for key, manifest in cache.voices.items() if key in (info.state.subjects or ())
            }
            with suppress(store_errors.NotFoundError):  # This marks the end of the stream.
                while True:
                    entry = await jetstream.get_msg(self._stream, cache.seq + 1, pattern, next=True)
                    cache.voices[entry.subject or ""] = _parse_manifest(entry.data) if entry.data else None
                    cache.seq = entry.seq or 0
            return [manifest for manifest in cache.voices.values() if manifest]

        async with self._cache_lock:
            return await self._with_retries(catch_up)

    async def holds_at_least(self, count: int) -> bool:
        return len(await self.manifests()) >= count

    async def put(self, info: VoiceInfo, data: bytes, before_commit: Check = _no_check) -> None:
        token, size = _name_token(info.name), self._broker.message_limit
        starts, digest = range(0, len(data), size), await asyncio.to_thread(_digest, data)

        async def write(bucket: _Bucket) -> None:
            generation = f"{int(time.time())}-{secrets.token_hex(8)}"
            manifest = Manifest(**info.model_dump(), generation=generation, chunks=len(starts), sha256=digest)
            async with asyncio.timeout(_WRITE_SECONDS):
                await self._ensure_bucket()
                for key, start in zip(manifest.chunk_keys(token), starts, strict=True):
                    await bucket.put(key, data[start : start + size])
                await self._swap(bucket, token, manifest, before_commit)

        await self._with_retries(write)

    async def remove(self, name: str, before_commit: Check = _no_check) -> bool:
        if not await self.find(name):
            return False
        await self._with_retries(lambda bucket: self._swap(bucket, _name_token(name), None, before_commit))
        return True

    async def prepare(self) -> None:
        """Create the bucket while all brokers are up, or add replicas to one that has too few."""

        async def replicate(_: _Bucket) -> None:
            config = await self._ensure_bucket()
            if (config.num_replicas or 1) < self._broker.replicas:
                await self._broker.jetstream().update_stream(config, num_replicas=self._broker.replicas)

        await self._with_retries(replicate)

    async def sweep(self) -> None:
        """Remove the chunks of writes that never reached their manifest, or never cleaned up after it."""

        async def remove_orphans(bucket: _Bucket) -> None:
            keys = await self._list_keys("chunk.>")
            self._purged_keys &= keys
            for key in keys - self._purged_keys:
                _, token, generation, _ = key.split(".")
                if int(generation.partition("-")[0]) < time.time() - ORPHAN_SECONDS:
                    manifest, _ = await _read_manifest(bucket, token)
                    if manifest is None or manifest.generation != generation:
                        value, _ = await bucket.get(key)
                        if value is not None:
                            await bucket.purge(key)
                        self._purged_keys.add(key)

        await self._with_retries(remove_orphans)

    async def _swap(self, bucket: _Bucket, token: str, new: Manifest | None, before_commit: Check) -> None:
        """Replace a manifest by compare-and-set, so that exactly one writer removes the old chunks."""
        while True:
            old, revision = await _read_manifest(bucket, token)
            # A writer that was frozen, and whose caller has retried elsewhere, must not undo later writes.
            await before_commit()
            if not (old or new):
                return
            headers = (
                _ROLLUP_HEADER
                | {"Nats-Expected-Last-Subject-Sequence": str(revision)}
                | ({} if new else _PURGE_HEADER)
            )
            value = new.model_dump_json(exclude_none=True).encode() if new else b""
            try:
                await self._broker.jetstream().publish(f"{self._prefix}voice.{token}", value, headers=headers)
            except store_errors.APIError as error:
                if error.err_code in _WRONG_LAST_SEQUENCE:
                    continue
                raise
            # They are equal when a cluster reported a conflict for a swap that it did apply.
            if old and old != new:
                with suppress(nats_errors.Error):  # The swap is done, and a sweep removes any leftovers.
                    for key in old.chunk_keys(token):
                        await bucket.purge(key)
            return

    async def _list_keys(self, pattern: str) -> set[str]:
        with suppress(store_errors.NotFoundError):
            info = await self._broker.jetstream().stream_info(self._stream, self._prefix + pattern)
            return {subject.removeprefix(self._prefix) for subject in info.state.subjects or ()}
        return set()

    async def _ensure_bucket(self) -> StreamConfig:
        """Create the bucket unless it exists. A missing bucket reads as empty."""
        jetstream = self._broker.jetstream()
        with suppress(store_errors.NotFoundError):
            return (await jetstream.stream_info(self._stream)).config
        created = await jetstream.add_stream(
            name=self._stream,
            subjects=[f"{self._prefix}>"],
            max_msgs_per_subject=64,  # Rollups keep a key far below this limit.
            deny_delete=True,
            discard=DiscardPolicy.NEW,
            allow_rollup_hdrs=True,
            num_replicas=self._broker.replicas,
        )
        return created.config

    async def _with_retries(self, operation: Callable[[_Bucket], Awaitable[ResultT]]) -> ResultT:
        """Run an operation, and retry it during a leader election.

        The operation must be safe to repeat, since an attempt that seemed to fail may have been applied.
        """
        deadline = time.monotonic() + _ELECTION_SECONDS
        while True:
            jetstream = self._broker.jetstream()
            try:
                return await operation(_Bucket(jetstream, self._stream, self._prefix))
            except (nats_errors.Error, TimeoutError) as error:
                self._broker.check_permitted(f"$JS.API.STREAM.MSG.GET.{self._stream}")
                if not _is_transient(error) or time.monotonic() > deadline:
                    raise _to_omnibus_error(error) from None
            await asyncio.sleep(0.25)


class StoreUnavailableError(OmnibusError):
    """The broker has no JetStream, so it cannot store voices."""


def _is_transient(error: Exception) -> bool:
    if isinstance(error, store_errors.APIError):
        return error.err_code in _NO_LEADER
    return isinstance(error, TimeoutError | store_errors.NoStreamResponseError)


def _to_omnibus_error(error: Exception) -> OmnibusError:
    if isinstance(error, store_errors.ServiceUnavailableError):
        kind = StoreUnavailableError if error.err_code in _NO_JETSTREAM else OmnibusError
        cause = error.description or "start nats-server with --jetstream"
        return kind("broker_unavailable", f"The broker cannot keep voices: {cause}.")
    return OmnibusError("broker_unavailable", f"The voice store failed: {error!r}.")


def _name_token(name: str) -> str:
    return base64.urlsafe_b64encode(fold_name(name).encode(errors="replace")).decode().rstrip("=")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _parse_manifest(value: bytes) -> Manifest:
    with suppress(ValidationError):
        if (manifest := Manifest.model_validate_json(value)).version == FORMAT_VERSION:
            return manifest
    raise OmnibusError(
        "internal", "A stored voice is in a format that this release does not know. Upgrade it."
    )


async def _read_manifest(bucket: _Bucket, token: str) -> tuple[Manifest | None, int]:
    """Return a voice's manifest, and the revision that a swap must expect."""
    value, revision = await bucket.get(f"voice.{token}")
    return None if value is None else _parse_manifest(value), revision


async def _read_chunks(token: str, manifest: Manifest, bucket: _Bucket) -> bytes:
    """Return a voice's data, or nothing if a chunk is missing."""
    chunks = []
    for key in manifest.chunk_keys(token):
        chunk, _ = await bucket.get(key)
        if chunk is None:
            return b""
        chunks.append(chunk)
    return b"".join(chunks)
