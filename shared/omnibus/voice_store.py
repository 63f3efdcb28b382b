"""Uploaded voices in a NATS KV bucket. docs/voices.md describes the stored format.

A voice is its chunks, written under a fresh generation, and then a manifest that points at them.
Swapping the manifest is the one step that changes what readers see.
"""

import asyncio
import base64
import hashlib
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from nats import errors as nats_errors
from nats.js import errors as store_errors
from nats.js.kv import KeyValue
from pydantic import ValidationError

from omnibus.broker import Broker
from omnibus.errors import OmnibusError, quoted
from omnibus.voices import MAX_NAME_CHARACTERS, VoiceInfo, folded

FORMAT_VERSION = 1
_WRITE_SECONDS = 60
# Far longer than a write may take, so that a sweep never meets one, even with clocks apart.
ORPHAN_SECONDS = 600


class Manifest(VoiceInfo):
    version: int = FORMAT_VERSION
    generation: str
    chunks: int
    sha256: str

    @property
    def info(self) -> VoiceInfo:
        return VoiceInfo.model_construct(**{name: getattr(self, name) for name in VoiceInfo.model_fields})


class VoiceStore:
    """Anyone may read. Only the `voices` service writes."""

    def __init__(self, broker: Broker, namespace: str) -> None:
        self._broker = broker
        self._name = f"{namespace}-voices"
        self._stream, self._prefix = f"KV_{self._name}", f"$KV.{self._name}."
        self._listed: tuple[object, list[Manifest]] = (None, [])

    async def find(self, name: str) -> Manifest | None:
        """Read afresh each time: a watch can lag for many seconds after the broker restarts."""
        if not 0 < len(folded(name)) <= 3 * MAX_NAME_CHARACTERS or len(name.strip()) > MAX_NAME_CHARACTERS:
            return None
        async with self._bucket() as bucket:
            return (await _current(bucket, _token(name)))[0]

    async def read(self, name: str) -> tuple[Manifest, bytes] | None:
        tried = None
        while manifest := await self.find(name):
            if manifest.generation == tried:
                raise OmnibusError(
                    "internal", f"The stored voice {quoted(name)} is damaged. Upload it again."
                )
            tried = manifest.generation
            # A chunk is missing when the voice has just been replaced; then the manifest is new.
            async with self._bucket() as bucket:
                with suppress(store_errors.KeyNotFoundError):
                    keys = [f"chunk.{_token(name)}.{tried}.{number}" for number in range(manifest.chunks)]
                    data = b"".join([(await bucket.get(key)).value or b"" for key in keys])
                    if await asyncio.to_thread(_digest, data) == manifest.sha256:
                        return manifest, data
        return None

    async def manifests(self) -> list[Manifest]:
        async with self._bucket() as bucket:
            with suppress(store_errors.NotFoundError):
                info = await self._broker.jetstream().stream_info(self._stream)
                state = (info.created, info.state.last_seq, info.state.messages)
                if state != self._listed[0]:
                    self._listed = (state, await _all_manifests(bucket))
                return self._listed[1]
        return []

    async def holds_at_least(self, count: int) -> bool:
        """Keys are quick to count, but those of deleted voices are among them."""
        async with self._bucket():
            keys = await self._keys("voice.*")
        return len(keys) >= count and len(await self.manifests()) >= count

    async def put(self, info: VoiceInfo, data: bytes) -> None:
        token, size = _token(info.name), self._broker.message_limit
        generation = f"{int(time.time())}-{secrets.token_hex(8)}"
        starts, digest = range(0, len(data), size), await asyncio.to_thread(_digest, data)
        manifest = Manifest(**info.model_dump(), generation=generation, chunks=len(starts), sha256=digest)
        async with self._bucket(create=True) as bucket, asyncio.timeout(_WRITE_SECONDS):
            for number, start in enumerate(starts):
                await bucket.put(f"chunk.{token}.{generation}.{number}", data[start : start + size])
            await self._swap(bucket, token, manifest)

    async def remove(self, name: str) -> bool:
        if not await self.find(name):
            return False
        async with self._bucket() as bucket:
            return await self._swap(bucket, _token(name), None) is not None

    async def sweep(self) -> None:
        """Remove the chunks of writes that never reached their manifest, or never cleaned up after it."""
        async with self._bucket() as bucket:
            for token, generation in {tuple(key.split(".")[1:3]) for key in await self._keys("chunk.>")}:
                if int(generation.partition("-")[0]) < time.time() - ORPHAN_SECONDS:
                    manifest, _ = await _current(bucket, token)
                    if manifest is None or manifest.generation != generation:
                        await self._purge(token, generation)

    async def _swap(self, bucket: KeyValue, token: str, new: Manifest | None) -> Manifest | None:
        """Compare and set, so that each manifest is replaced by one writer, who removes its chunks."""
        while True:
            old, revision = await _current(bucket, token)
            try:
                if new:
                    await bucket.update(
                        f"voice.{token}", new.model_dump_json(exclude_none=True).encode(), revision
                    )
                elif old:
                    await bucket.delete(f"voice.{token}", revision)
            except store_errors.APIError as error:
                if isinstance(error, store_errors.KeyWrongLastSequenceError) or error.err_code in (
                    10071,
                    10164,
                ):
                    continue
                raise
            if old:
                with suppress(nats_errors.Error):  # the change is made, and a sweep will do this
                    await self._purge(token, old.generation)
            return old

    async def _purge(self, token: str, generation: str) -> None:
        """`KeyValue.purge` would leave a marker for each chunk."""
        await self._broker.jetstream().purge_stream(
            self._stream, subject=f"{self._prefix}chunk.{token}.{generation}.*"
        )

    async def _keys(self, pattern: str) -> list[str]:
        with suppress(store_errors.NotFoundError):
            info = await self._broker.jetstream().stream_info(self._stream, self._prefix + pattern)
            return [subject.removeprefix(self._prefix) for subject in info.state.subjects or ()]
        return []

    @asynccontextmanager
    async def _bucket(self, create: bool = False) -> AsyncIterator[KeyValue]:
        """The bucket is made by the first write; until then it reads as empty."""
        jetstream = self._broker.jetstream()
        try:
            if create:
                try:
                    await jetstream.stream_info(self._stream)
                except store_errors.NotFoundError:
                    await jetstream.create_key_value(bucket=self._name, history=1)
            yield KeyValue(self._name, self._stream, self._prefix, jetstream, direct=False)
        except store_errors.ServiceUnavailableError as error:
            cause = error.description or "start nats-server with --jetstream"
            raise StoreUnavailableError(
                "broker_unavailable", f"The broker cannot keep voices: {cause}."
            ) from None
        except (nats_errors.Error, TimeoutError) as error:
            raise OmnibusError("broker_unavailable", f"The voice store failed: {error!r}.") from None


class StoreUnavailableError(OmnibusError):
    """The broker has no JetStream, or no room in it."""


def _token(name: str) -> str:
    return base64.urlsafe_b64encode(folded(name).encode(errors="replace")).decode().rstrip("=")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _parsed(value: bytes | None) -> Manifest:
    with suppress(ValidationError):
        if (manifest := Manifest.model_validate_json(value or b"")).version == FORMAT_VERSION:
            return manifest
    raise OmnibusError(
        "internal", "A stored voice is in a format that this release does not know. Upgrade it."
    )


async def _current(bucket: KeyValue, token: str) -> tuple[Manifest | None, int]:
    """A voice's manifest, and the revision to replace."""
    try:
        entry = await bucket.get(f"voice.{token}")
    except store_errors.KeyNotFoundError as missing:
        return None, missing.entry.revision if missing.entry else 0
    return _parsed(entry.value), entry.revision or 0


async def _all_manifests(bucket: KeyValue) -> list[Manifest]:
    latest = {}
    watcher = await bucket.watch("voice.*", include_history=True, inactive_threshold=5)
    try:
        async with asyncio.timeout(10):
            while entry := await anext(watcher):
                latest[entry.key] = entry
    finally:
        await watcher.stop()  # type: ignore[no-untyped-call]
    return [_parsed(entry.value) for entry in latest.values() if not entry.operation]
