"""Uploaded voices in a NATS KV bucket. docs/voices.md describes the stored format.

A voice is its chunks, written under a fresh generation, and then a manifest that points at them.
Swapping the manifest is the one step that changes what readers see.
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
# Far longer than a write may take, so that a sweep never meets one, even with clocks apart.
ORPHAN_SECONDS = 600
# A cluster that has lost a node answers nothing while it elects a leader.
_ELECTION_SECONDS = 15
_NO_LEADER, _NO_JETSTREAM = (10005, 10008, 10009), (None, 10039, 10076)
_SWAPPED_MEANWHILE = (10071, 10164)
# Old values go by rollup alone, as with `KeyValue.purge`. Every other way has lost voices: docs/voices.md.
_REPLACING, _REMOVING = {"Nats-Rollup": "sub"}, {"KV-Operation": "PURGE"}

Result = TypeVar("Result")
Check = Callable[[], Awaitable[None]]


async def _always() -> None:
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
class _Seen:
    """The bucket, as far as it has been read."""

    created: object = None
    seq: int = 0
    voices: dict[str, Manifest | None] = field(default_factory=dict)  # None, if deleted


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
        await self.jetstream.publish(self.prefix + key, headers=_REMOVING | _REPLACING)


class VoiceStore:
    """Anyone may read. Only the `voices` service writes."""

    def __init__(self, broker: Broker, namespace: str) -> None:
        self._broker = broker
        self._name = f"{namespace}-voices"
        self._stream, self._prefix = f"KV_{self._name}", f"$KV.{self._name}."
        self._seen = _Seen()
        self._emptied: set[str] = set()  # keys that a sweep has seen to hold only a marker
        self._listing = asyncio.Lock()

    async def find(self, name: str) -> Manifest | None:
        """Read afresh each time: a watch can lag for many seconds after the broker restarts."""
        if not 0 < len(fold_name(name)) <= 3 * MAX_NAME_CHARACTERS or len(name.strip()) > MAX_NAME_CHARACTERS:
            return None
        return (await self._using(lambda bucket: _current(bucket, _token(name))))[0]

    async def read(self, name: str) -> tuple[Manifest, bytes] | None:
        tried = None
        while manifest := await self.find(name):
            if manifest.generation == tried:
                raise OmnibusError(
                    "internal", f"The stored voice {quote_text(name)} is damaged. Upload it again."
                )
            tried = manifest.generation
            # A chunk is missing when the voice has just been replaced; then the manifest is new.
            data = await self._using(partial(_chunks, _token(name), manifest))
            if await asyncio.to_thread(_digest, data) == manifest.sha256:
                return manifest, data
        return None

    async def manifests(self) -> list[Manifest]:
        """It reads only what has changed, and from the stream's leader. A watch may miss entries, or lag."""

        async def catch_up(_: _Bucket) -> list[Manifest]:
            jetstream, pattern = self._broker.jetstream(), f"{self._prefix}voice.*"
            try:
                info = await jetstream.stream_info(self._stream, pattern)
            except store_errors.NotFoundError:
                return []
            if info.created != self._seen.created or info.state.last_seq < self._seen.seq:
                self._seen = _Seen(info.created)
            seen = self._seen
            seen.voices = {
                key: known for key, known in seen.voices.items() if key in (info.state.subjects or ())
            }
            with suppress(store_errors.NotFoundError):  # the end
                while True:
                    entry = await jetstream.get_msg(self._stream, seen.seq + 1, pattern, next=True)
                    seen.voices[entry.subject or ""] = _parsed(entry.data) if entry.data else None
                    seen.seq = entry.seq or 0
            return [manifest for manifest in seen.voices.values() if manifest]

        async with self._listing:
            return await self._using(catch_up)

    async def holds_at_least(self, count: int) -> bool:
        return len(await self.manifests()) >= count

    async def put(self, info: VoiceInfo, data: bytes, still_wanted: Check = _always) -> None:
        token, size = _token(info.name), self._broker.message_limit
        starts, digest = range(0, len(data), size), await asyncio.to_thread(_digest, data)

        async def write(bucket: _Bucket) -> None:
            generation = f"{int(time.time())}-{secrets.token_hex(8)}"
            manifest = Manifest(**info.model_dump(), generation=generation, chunks=len(starts), sha256=digest)
            async with asyncio.timeout(_WRITE_SECONDS):
                await self._make_bucket()
                for key, start in zip(manifest.chunk_keys(token), starts, strict=True):
                    await bucket.put(key, data[start : start + size])
                await self._swap(bucket, token, manifest, still_wanted)

        await self._using(write)

    async def remove(self, name: str, still_wanted: Check = _always) -> bool:
        if not await self.find(name):
            return False
        await self._using(lambda bucket: self._swap(bucket, _token(name), None, still_wanted))
        return True

    async def prepare(self) -> None:
        """Make the bucket while all brokers are up, and give one that has too few copies more."""

        async def replicate(_: _Bucket) -> None:
            config = await self._make_bucket()
            if (config.num_replicas or 1) < self._broker.replicas:
                await self._broker.jetstream().update_stream(config, num_replicas=self._broker.replicas)

        await self._using(replicate)

    async def sweep(self) -> None:
        """Remove the chunks of writes that never reached their manifest, or never cleaned up after it."""

        async def remove_orphans(bucket: _Bucket) -> None:
            keys = await self._keys("chunk.>")
            self._emptied &= keys
            for key in keys - self._emptied:
                _, token, generation, _ = key.split(".")
                if int(generation.partition("-")[0]) < time.time() - ORPHAN_SECONDS:
                    manifest, _ = await _current(bucket, token)
                    if manifest is None or manifest.generation != generation:
                        value, _ = await bucket.get(key)
                        if value is not None:
                            await bucket.purge(key)
                        self._emptied.add(key)

        await self._using(remove_orphans)

    async def _swap(self, bucket: _Bucket, token: str, new: Manifest | None, still_wanted: Check) -> None:
        """Compare and set, so that each manifest is replaced by one writer, who removes its chunks."""
        while True:
            old, revision = await _current(bucket, token)
            # A writer that was frozen, and whose caller has turned to another, must not undo what came since.
            await still_wanted()
            if not (old or new):
                return
            headers = (
                _REPLACING
                | {"Nats-Expected-Last-Subject-Sequence": str(revision)}
                | ({} if new else _REMOVING)
            )
            value = new.model_dump_json(exclude_none=True).encode() if new else b""
            try:
                await self._broker.jetstream().publish(f"{self._prefix}voice.{token}", value, headers=headers)
            except store_errors.APIError as error:
                if error.err_code in _SWAPPED_MEANWHILE:
                    continue
                raise
            if old and old != new:  # a cluster may have refused a swap in word, and made it
                with suppress(nats_errors.Error):  # the change is made, and a sweep will do this
                    for key in old.chunk_keys(token):
                        await bucket.purge(key)
            return

    async def _keys(self, pattern: str) -> set[str]:
        with suppress(store_errors.NotFoundError):
            info = await self._broker.jetstream().stream_info(self._stream, self._prefix + pattern)
            return {subject.removeprefix(self._prefix) for subject in info.state.subjects or ()}
        return set()

    async def _make_bucket(self) -> StreamConfig:
        """Until it is made, it reads as empty."""
        jetstream = self._broker.jetstream()
        with suppress(store_errors.NotFoundError):
            return (await jetstream.stream_info(self._stream)).config
        made = await jetstream.add_stream(
            name=self._stream,
            subjects=[f"{self._prefix}>"],
            max_msgs_per_subject=64,  # never reached
            deny_delete=True,
            discard=DiscardPolicy.NEW,
            allow_rollup_hdrs=True,
            num_replicas=self._broker.replicas,
        )
        return made.config

    async def _using(self, work: Callable[[_Bucket], Awaitable[Result]]) -> Result:
        """`work` may be done twice, since what seems to have failed may have been done."""
        deadline = time.monotonic() + _ELECTION_SECONDS
        while True:
            jetstream = self._broker.jetstream()
            try:
                return await work(_Bucket(jetstream, self._stream, self._prefix))
            except (nats_errors.Error, TimeoutError) as error:
                self._broker.check_permitted(f"$JS.API.STREAM.MSG.GET.{self._stream}")
                if not _may_pass(error) or time.monotonic() > deadline:
                    raise _failure(error) from None
            await asyncio.sleep(0.25)


class StoreUnavailableError(OmnibusError):
    """The broker has no JetStream, and so no voices."""


def _may_pass(error: Exception) -> bool:
    if isinstance(error, store_errors.APIError):
        return error.err_code in _NO_LEADER
    return isinstance(error, TimeoutError | store_errors.NoStreamResponseError)


def _failure(error: Exception) -> OmnibusError:
    if isinstance(error, store_errors.ServiceUnavailableError):
        kind = StoreUnavailableError if error.err_code in _NO_JETSTREAM else OmnibusError
        cause = error.description or "start nats-server with --jetstream"
        return kind("broker_unavailable", f"The broker cannot keep voices: {cause}.")
    return OmnibusError("broker_unavailable", f"The voice store failed: {error!r}.")


def _token(name: str) -> str:
    return base64.urlsafe_b64encode(fold_name(name).encode(errors="replace")).decode().rstrip("=")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _parsed(value: bytes) -> Manifest:
    with suppress(ValidationError):
        if (manifest := Manifest.model_validate_json(value)).version == FORMAT_VERSION:
            return manifest
    raise OmnibusError(
        "internal", "A stored voice is in a format that this release does not know. Upgrade it."
    )


async def _current(bucket: _Bucket, token: str) -> tuple[Manifest | None, int]:
    """A voice's manifest, and the revision to replace."""
    value, revision = await bucket.get(f"voice.{token}")
    return None if value is None else _parsed(value), revision


async def _chunks(token: str, manifest: Manifest, bucket: _Bucket) -> bytes:
    """Return a voice's data, or nothing if a chunk is missing."""
    chunks = []
    for key in manifest.chunk_keys(token):
        chunk, _ = await bucket.get(key)
        if chunk is None:
            return b""
        chunks.append(chunk)
    return b"".join(chunks)
