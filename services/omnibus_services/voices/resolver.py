"""Resolves a request's voice to inline reference audio, a built-in voice or an upload."""

import asyncio
from contextlib import suppress

import numpy as np
from cachetools import LRUCache

from omnibus.errors import OmnibusError, format_list, invalid_field, quote_text, unsupported_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.visible_text import escape_hidden
from omnibus.voice_bucket import StoreError, StoreUnavailableError
from omnibus.voice_store import Manifest, VoiceStore
from omnibus_services.voices.voice import MAX_ABS_VALUE, HasVoices, Voice

_CACHE_BYTES = 64 * 1024 * 1024
_ADVICE_SECONDS = 1  # A lookup that can only improve an error message gets this long.


class VoiceResolver:
    def __init__(self, adapter: HasVoices, store: VoiceStore) -> None:
        self._adapter = adapter
        self._capabilities = adapter.capabilities
        self._store = store
        # Its keys are digests, so no entry goes stale.
        self._cache: LRUCache[str, bytes] = LRUCache(_CACHE_BYTES, len)

    async def resolve(self, request: SpeechRequest) -> Voice:
        """Return the request's voice. With inline reference audio or an embedding, its name is ignored."""
        if request.speaker_embedding is not None:
            if request.ref_audio is not None:
                raise invalid_field("speaker_embedding", "Send this or `ref_audio`, not both.")
            self._check_embedding(len(request.speaker_embedding), "speaker_embedding")
            return Voice(
                embedding=_validate_embedding(np.array(request.speaker_embedding), "speaker_embedding")
            )
        if request.ref_audio is not None:
            self._check_cloning("ref_audio")
            return Voice(sample=request.ref_audio, ref_text=request.ref_text)
        if not (name := request.voice or next(iter(self._capabilities.own_speakers), None)):
            return Voice()
        if own := self._adapter.own_voice(name):
            return Voice(name=own)
        takes_uploads = self._capabilities.reference_audio or self._capabilities.embedding_length is not None
        with suppress(StoreUnavailableError):  # A broker without JetStream has no uploads.
            if takes_uploads and (voice := await self._load_upload(name, (request.ref_text or "").strip())):
                return voice
        uploads: list[Manifest] = []
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_ADVICE_SECONDS):
                if takes_uploads:
                    uploads = await self._store.manifests()
                elif manifest := await self._store.find(name):
                    self._check_upload(manifest)
        own_names = self._capabilities.own_speakers
        known = format_list(
            [*own_names, *(escape_hidden(upload.name) for upload in uploads if self._can_use(upload))],
            limit=60,
        )
        advice = f"Choose from: {known}." if known else "Upload one, or send `ref_audio`."
        message = f"voice: There is no voice {quote_text(name)}. {advice} {self._adapter.speaker_advice}"
        raise OmnibusError("unknown_voice", message.rstrip(), "voice")

    async def _load_upload(self, name: str, ref_text: str) -> Voice | None:
        if not (manifest := await self._store.find(name)):
            return None
        self._check_upload(manifest)
        if (data := self._cache.get(manifest.sha256)) is None:
            if not (found := await self._store.read(name)):
                return None
            manifest, data = found  # The upload may have been replaced since `find`.
            self._check_upload(manifest)
            self._cache[manifest.sha256] = data
        if manifest.embedding_source == "audio":
            return Voice(sample=data, ref_text=ref_text or manifest.ref_text)
        return Voice(embedding=_validate_embedding(np.frombuffer(data, "<f8"), "voice"))

    def _can_use(self, upload: Manifest) -> bool:
        if upload.embedding_dim is None:
            return self._capabilities.reference_audio
        return upload.embedding_dim == self._capabilities.embedding_length

    def _check_upload(self, manifest: Manifest) -> None:
        if manifest.embedding_dim is None:
            self._check_cloning("voice")
        else:
            self._check_embedding(manifest.embedding_dim, "voice")

    def _check_cloning(self, param: str) -> None:
        if not self._capabilities.reference_audio:
            raise unsupported_field(
                param, f"This model cannot clone a voice from a sample. {self._adapter.cloning_advice}"
            )

    def _check_embedding(self, length: int, param: str) -> None:
        if (wanted := self._capabilities.embedding_length) is None:
            takes_audio = self._capabilities.reference_audio
            advice = "Send a sample, as `ref_audio`." if takes_audio else self._adapter.cloning_advice
            raise unsupported_field(param, f"This model cannot clone a voice from an embedding. {advice}")
        if length != wanted:
            raise invalid_field(param, f"The embedding has {length} values, and this model takes {wanted}.")


def _validate_embedding(values: np.typing.NDArray[np.float64], param: str) -> np.typing.NDArray[np.float32]:
    if not (np.abs(values) <= MAX_ABS_VALUE).all():
        raise invalid_field(param, f"The embedding's values must be finite, and within ±{MAX_ABS_VALUE:,}.")
    return values.astype(np.float32)
