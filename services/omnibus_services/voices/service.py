"""Implements the `voices` service, the only writer of the voice store: `list`, `get`, `add` and `remove`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from omnibus import Card, Client, End, OmnibusError
from omnibus.errors import format_list, invalid_field, quote_text, validate_fields
from omnibus.protocol import wire
from omnibus.protocol.requests.voices import (
    MAX_VOICES,
    AddVoice,
    ListVoices,
    NamedVoice,
    VoiceInfo,
    check_name_is_visible,
    fold_name,
)
from omnibus.protocol.subjects import model_token
from omnibus.voice_store import VoiceStore
from omnibus_services.media.reference_audio import check_reference_audio
from omnibus_services.runtime.service import Frames, NextInput, Service, confirm_caller
from omnibus_services.runtime.worker import Worker
from omnibus_services.voices.upkeep import StoreUpkeep


@dataclass
class _Operation:
    schema: type[BaseModel]
    run: Callable[[Any], Awaitable[dict[str, Any]]]
    stage: str = "voices"
    capabilities: dict[str, Any] = field(default_factory=dict)
    max_jobs: int = 8

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        return self._respond(validate_fields(self.schema, fields))

    async def _respond(self, request: BaseModel) -> Frames:
        yield End(result=await self.run(request))


class VoiceService:
    def __init__(self, client: Client, store_dir: Path | None = None) -> None:
        self._client = client
        self._store = VoiceStore(client.broker, client.namespace, store_dir)

    async def serve(
        self, max_jobs: int | None = None, max_queue: int | None = None, health_file: Path | None = None
    ) -> None:
        upkeep = StoreUpkeep(self._store, self._client.broker)
        operations: dict[str, Service] = {
            "list": _Operation(ListVoices, self._list),
            "get": _Operation(NamedVoice, self._get),
            "add": _Operation(AddVoice, self._add, capabilities={"store": upkeep.state}),
            "remove": _Operation(NamedVoice, self._remove),
        }
        task = asyncio.create_task(upkeep.run())
        try:
            await Worker(self._client, operations.items(), max_jobs, max_queue).run(health_file)
        finally:
            task.cancel()

    async def _list(self, request: ListVoices) -> dict[str, Any]:
        # Discovery mostly waits, so the store is read meanwhile.
        discovery = asyncio.create_task(self._discover_speech_models())
        try:
            uploads = sorted(await self._store.manifests(), key=lambda upload: fold_name(upload.name))
            uploaded_voices = [
                upload.model_dump(include=set(VoiceInfo.model_fields), exclude_none=True)
                for upload in uploads
            ]
        finally:
            models = await discovery
        if request.model:
            known, token = [card.name for card in models], model_token(request.model)
            if not (models := [card for card in models if model_token(card.name) == token]):
                message = (
                    f"model: No speech model {quote_text(request.model)} is live, only: {format_list(known)}."
                )
                raise OmnibusError("model_not_found", message, "model")
        names = {"default", *_own_voices(models), *(fold_name(upload.name) for upload in uploads)}
        return {"voices": sorted(names), "uploaded_voices": uploaded_voices}

    async def _get(self, request: NamedVoice) -> dict[str, Any]:
        if not (found := await self._store.read(request.name)):
            raise _not_found(request.name)
        manifest, data = found
        if manifest.embedding_source == "audio":
            return wire.as_map(manifest.info) | {"audio_sample": data}
        return wire.as_map(manifest.info) | {"speaker_embedding": np.frombuffer(data, "<f8").tolist()}

    async def _add(self, request: AddVoice) -> dict[str, Any]:
        """Every check comes before the first write, so a refused upload leaves the old voice as it was."""
        if (request.audio_sample is None) == (request.speaker_embedding is None):
            raise invalid_field("audio_sample", "Send either `audio_sample` or `speaker_embedding`.")
        if request.audio_sample is not None:
            data = request.audio_sample
            kind = {
                "embedding_source": "audio",
                "mime_type": await asyncio.to_thread(check_reference_audio, data),
            }
        else:
            data = np.array(request.speaker_embedding, "<f8").tobytes()
            kind = {"embedding_source": "direct", "mime_type": "application/octet-stream"}
        if request.created_at is None:
            check_name_is_visible(request.name)
            _check_against_models(await self._discover_speech_models(), request)
        if await self._store.holds_at_least(MAX_VOICES) and not await self._store.find(request.name):
            raise invalid_field("name", f"There are {MAX_VOICES} uploaded voices already. Delete one first.")
        metadata = {
            "created_at": int(time.time()) if request.created_at is None else request.created_at,
            "file_size": len(data),
            "embedding_dim": len(request.speaker_embedding or ()) or None,
        }
        info = VoiceInfo.model_validate(request.model_dump() | kind | metadata)
        await self._store.put(info, data, confirm_caller.get())
        return wire.as_map(info)

    async def _remove(self, request: NamedVoice) -> dict[str, Any]:
        if not await self._store.remove(request.name, confirm_caller.get()):
            raise _not_found(request.name)
        return {"name": request.name}

    async def _discover_speech_models(self) -> list[Card]:
        return [card for card in await self._client.discover() if card.stage in ("tts", "audio-decoder")]


def _own_voices(models: list[Card]) -> set[str]:
    return {fold_name(name) for card in models for name in card.voices}


def _check_against_models(models: list[Card], request: AddVoice) -> None:
    if fold_name(request.name) in _own_voices(models):
        raise invalid_field(
            "name", f"{quote_text(request.name)} is a model's own voice. Choose another name."
        )
    lengths = {card.capabilities.get("embedding_length") for card in models} - {None}
    if request.speaker_embedding and lengths and len(request.speaker_embedding) not in lengths:
        accepted = format_list(map(str, lengths))
        problem = f"The live models take {accepted} values, not {len(request.speaker_embedding)}."
        raise invalid_field("speaker_embedding", problem)


def _not_found(name: str) -> OmnibusError:
    return OmnibusError("voice_not_found", f"name: No uploaded voice is called {quote_text(name)}.", "name")
