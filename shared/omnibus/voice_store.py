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
from pathlib import Path
from typing import Self

from nats.js import errors as store_errors
from pydantic import BaseModel, ValidationError

from nats import errors as nats_errors
from omnibus.errors import OmnibusError, quote_text
from omnibus.protocol.cards import Card
from omnibus.protocol.requests.voices import MAX_NAME_CHARACTERS, VoiceInfo, fold_name
from omnibus.transport.broker import Broker
from omnibus.voice_bucket import Bucket, StoreError

FORMAT_VERSION = 1
_WRITE_SECONDS = 60
# This is far longer than a write may take, so a sweep never meets one in progress, even with clock skew.
ORPHAN_SECONDS = 600
_PROBE_KEY = "probe"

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


class StoreState(BaseModel):
    """What a `voices` service last found of the store. Its `add` card has this as a capability."""

    problem: str | None = None
    stuck: bool = False  # Only a restart of the broker may help.

    @classmethod
    def from_cards(cls, cards: list[Card]) -> Self:
        states = [
            cls.model_validate(card.capabilities.get("store", {})) for card in cards if card.stage == "voices"
        ]
        return next((state for state in states if state.problem), cls())


@dataclass
class _ManifestCache:
    """Holds the manifests in the bucket's stream, up to the sequence number `seq`."""

    created: object = None
    seq: int = 0
    voices: dict[str, Manifest | None] = field(default_factory=dict)  # A deleted voice is None.


class VoiceStore:
    """Reads and writes uploaded voices. Any process may read, but only the `voices` service writes."""

    def __init__(self, broker: Broker, namespace: str, store_dir: Path | None = None) -> None:
        """`store_dir` is the broker's folder, if the broker runs on this machine."""
        self._broker = broker
        self._bucket = Bucket(broker, f"{namespace}-voices", store_dir)
        self._cache = _ManifestCache()
        self._purged_keys: set[str] = set()  # A sweep has found that these keys hold only a purge marker.
        self._markers_rewritten = 0
        self._cache_lock = asyncio.Lock()

    async def find(self, name: str) -> Manifest | None:
        """Read a voice's manifest from the broker. A watch could lag for many seconds after a restart."""
        if not 0 < len(fold_name(name)) <= 3 * MAX_NAME_CHARACTERS or len(name.strip()) > MAX_NAME_CHARACTERS:
            return None
        return (await self._bucket.run(partial(self._read_manifest, _name_token(name))))[0]

    async def read(self, name: str) -> tuple[Manifest, bytes] | None:
        failed_generation = None
        while manifest := await self.find(name):
            if manifest.generation == failed_generation:
                raise OmnibusError(
                    "internal", f"The stored voice {quote_text(name)} is damaged. Upload it again."
                )
            failed_generation = manifest.generation
            # A chunk is missing if the voice has just been replaced. The loop then finds the new manifest.
            data = await self._bucket.run(partial(self._read_chunks, _name_token(name), manifest))
            if await asyncio.to_thread(_digest, data) == manifest.sha256:
                return manifest, data
        return None

    async def manifests(self) -> list[Manifest]:
        """List the voices by reading the changes from the stream's leader. A watch may lag or miss some."""

        async def catch_up() -> list[Manifest]:
            bucket, pattern = self._bucket, f"{self._bucket.prefix}voice.*"
            try:
                info = await bucket.jetstream.stream_info(bucket.stream, pattern)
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
                    entry = await bucket.jetstream.get_msg(bucket.stream, cache.seq + 1, pattern, next=True)
                    cache.voices[entry.subject or ""] = _parse_manifest(entry.data) if entry.data else None
                    cache.seq = entry.seq or 0
            return [manifest for manifest in cache.voices.values() if manifest]

        async with self._cache_lock:
            return await self._bucket.run(catch_up)

    async def holds_at_least(self, count: int) -> bool:
        return len(await self.manifests()) >= count

    async def put(self, info: VoiceInfo, data: bytes, before_commit: Check = _no_check) -> None:
        token, size = _name_token(info.name), self._broker.message_limit
        starts, digest = range(0, len(data), size), await asyncio.to_thread(_digest, data)

        async def write() -> None:
            generation = f"{int(time.time())}-{secrets.token_hex(8)}"
            manifest = Manifest(**info.model_dump(), generation=generation, chunks=len(starts), sha256=digest)
            async with asyncio.timeout(_WRITE_SECONDS):
                await self._bucket.check_room(len(data))
                await self._bucket.ensure()
                for key, start in zip(manifest.chunk_keys(token), starts, strict=True):
                    await self._bucket.put(key, data[start : start + size])
                await self._bucket.sync()  # A power cut must not leave a manifest without its chunks.
                await self._swap(token, manifest, before_commit)

        await self._bucket.run(write)

    async def remove(self, name: str, before_commit: Check = _no_check) -> bool:
        if not await self.find(name):
            return False
        await self._bucket.run(self._bucket.ensure)
        await self._bucket.run(partial(self._swap, _name_token(name), None, before_commit))
        return True

    async def prepare(self) -> None:
        """Create the bucket while all brokers are up, or add replicas to one that has too few."""

        async def replicate() -> None:
            config = await self._bucket.ensure()
            if (config.num_replicas or 1) < self._broker.replicas:
                await self._bucket.update(config.evolve(num_replicas=self._broker.replicas))

        await self._bucket.run(replicate)

    async def check(self) -> None:
        """Raise unless the store answers and has room. After a failed write, it must also take a new one."""
        bucket, size = self._bucket, self._broker.message_limit

        async def probe() -> None:
            await bucket.check_room(size)
            await bucket.get(_PROBE_KEY)
            if bucket.write_failed:
                await bucket.ensure()
                await bucket.put(_PROBE_KEY, bytes(size))
                await bucket.replace(_PROBE_KEY, None)
                bucket.write_failed = False

        await bucket.run(probe)

    async def sweep(self) -> None:
        """Remove the values that no voice needs."""
        await self._bucket.run(self._remove_old_values)
        await self._bucket.run(self._remove_orphans)
        await self._bucket.run(self._rewrite_markers)

    async def _remove_old_values(self) -> None:
        """Repeat the rollups that a killed broker has forgotten, as nats-server 2.10 and later can."""
        for key, count in (await self._bucket.count_entries(">")).items():
            if count > 1:
                await self._bucket.replace(key, *await self._bucket.get(key))

    async def _remove_orphans(self) -> None:
        """Remove the chunks of writes that never reached their manifest, or never cleaned up after it."""
        keys = set(await self._bucket.count_entries("chunk.>"))
        self._purged_keys &= keys
        for key in keys - self._purged_keys:
            _, token, generation, _ = key.split(".")
            if int(generation.partition("-")[0]) < time.time() - ORPHAN_SECONDS:
                manifest, _ = await self._read_manifest(token)
                if manifest is None or manifest.generation != generation:
                    value, _ = await self._bucket.get(key)
                    if value is not None:
                        await self._bucket.replace(key, None)
                    self._purged_keys.add(key)

    async def _rewrite_markers(self) -> None:
        """Move the deletion markers to the stream's end, since nats-server 2.9 keeps any file that holds one.

        This waits until their number has grown by an eighth, which bounds the work for each new marker.
        """
        if len(self._purged_keys) > self._markers_rewritten * 9 / 8:
            for key in self._purged_keys | set(await self._bucket.count_entries("voice.*")):
                value, revision = await self._bucket.get(key)
                if value is None:
                    await self._bucket.replace(key, None, revision)
            await self._bucket.sync()
            self._markers_rewritten = len(self._purged_keys)

    async def _swap(self, token: str, new: Manifest | None, before_commit: Check) -> None:
        """Replace a manifest by compare-and-set, so that exactly one writer removes the old chunks."""
        value = new.model_dump_json(exclude_none=True).encode() if new else None
        while True:
            old, revision = await self._read_manifest(token)
            # A writer that was frozen, and whose caller has retried elsewhere, must not undo later writes.
            await before_commit()
            if not (old or new) or await self._bucket.replace(f"voice.{token}", value, revision):
                break
        await self._bucket.sync()  # Until now, a power cut could bring back the old manifest.
        # They are equal when a cluster reported a conflict for a swap that it did apply.
        if old and old != new:
            # The swap is done, and a sweep removes any leftovers.
            with suppress(nats_errors.Error, TimeoutError, StoreError):
                for key in old.chunk_keys(token):
                    await self._bucket.replace(key, None)
            await self._bucket.sync()

    async def _read_manifest(self, token: str) -> tuple[Manifest | None, int]:
        """Return a voice's manifest, and the revision that a swap must expect."""
        value, revision = await self._bucket.get(f"voice.{token}")
        return None if value is None else _parse_manifest(value), revision

    async def _read_chunks(self, token: str, manifest: Manifest) -> bytes:
        """Return a voice's data, or nothing if a chunk is missing."""
        chunks = []
        for key in manifest.chunk_keys(token):
            chunk, _ = await self._bucket.get(key)
            if chunk is None:
                return b""
            chunks.append(chunk)
        return b"".join(chunks)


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
