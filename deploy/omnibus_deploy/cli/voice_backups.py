"""Writes and reads backups of uploaded voices, and reads vLLM-Omni's folder of uploads."""

import io
import json
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import soundfile
from safetensors import safe_open

from omnibus.errors import SetupError
from omnibus.protocol.requests.voices import MAX_SAMPLE_BYTES

# A loader reads one voice as the fields of `voices.add`.
VoiceLoader = Callable[[], dict[str, Any]]


def write_voice(backup: zipfile.ZipFile, number: int, voice: dict[str, Any]) -> None:
    """Entries are numbered, since a name may be one that no file system takes."""
    if "audio_sample" in voice:
        backup.writestr(f"{number}.audio", voice["audio_sample"])
    fields = {key: value for key, value in voice.items() if key != "audio_sample"}
    backup.writestr(f"{number}.json", json.dumps(fields, ensure_ascii=False, indent=1))


def read_names(backup_file: Path) -> list[str] | None:
    """Return the names of the voices in a backup, or None if the file is something else or is damaged."""
    if not backup_file.exists() or not backup_file.stat().st_size:
        return []
    try:
        with zipfile.ZipFile(backup_file) as backup:
            return [str(json.loads(backup.read(entry))["name"]) for entry in _list_voices(backup)]
    except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, KeyError, TypeError):
        return None


def find_voices(source: Path) -> dict[str, VoiceLoader]:
    """Return a loader for each voice, so that voices are read one at a time and fail separately."""
    if source.is_dir():
        if not (files := sorted(source.glob("*.safetensors"))):
            raise SetupError(f"{source} holds none of vLLM-Omni's uploads, which are .safetensors files.")
        return {path.name: partial(_load_from_vllm_omni, path) for path in files}
    try:
        with zipfile.ZipFile(source) as backup:
            return {name: partial(_load_from_backup, source, name) for name in _list_voices(backup)}
    except (OSError, zipfile.BadZipFile) as error:
        raise SetupError(f"{source} is no backup from `omnibus voices export` ({error}).") from None


def _list_voices(backup: zipfile.ZipFile) -> list[str]:
    entries = [name for name in backup.namelist() if name.endswith(".json")]
    if backup.namelist() and not entries:
        raise zipfile.BadZipFile("it holds no voices")
    return entries


def _load_from_backup(source: Path, entry: str) -> dict[str, Any]:
    with zipfile.ZipFile(source) as backup:
        fields: dict[str, Any] = json.loads(backup.read(entry))
        if fields["embedding_source"] == "audio":
            fields["audio_sample"] = backup.read(entry.removesuffix("json") + "audio")
    return fields


def _load_from_vllm_omni(path: Path) -> dict[str, Any]:
    with safe_open(path, "numpy") as file:
        header = file.metadata() or {}
        fields: dict[str, Any] = {"name": path.stem, "consent": "imported from vLLM-Omni"}
        fields |= {key: value for key, value in header.items() if value}
        fields["created_at"] = int(float(header.get("created_at", path.stat().st_mtime)))
        if "speaker_embedding" in file.keys():  # noqa: SIM118 (The file is not a mapping.)
            return fields | {"speaker_embedding": file.get_tensor("speaker_embedding").ravel().tolist()}
        samples, wav = file.get_tensor("audio"), io.BytesIO()
    channels_last = samples.T if len(samples) < samples.shape[-1] else samples
    # A 16-bit upload that was within the size limit may exceed it when written as floats.
    subtype = "FLOAT" if samples.nbytes < MAX_SAMPLE_BYTES - 1024 else "PCM_16"
    soundfile.write(wav, channels_last, int(header["sample_rate"]), subtype, format="WAV")
    return fields | {"audio_sample": wav.getvalue()}
