"""Finds a Piper model's voices on disk, or downloads them."""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from omnibus.errors import SetupError, format_list
from omnibus_services.hub import hub_file
from omnibus_services.spec import ModelSpec, require_cpu

REPOSITORY = "rhasspy/piper-voices"
DEFAULT_VOICE = "en_US-ljspeech-medium"

_VOICE_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(\w+)")


class Options(BaseModel):
    voices: list[str] | None = Field(default=None, min_length=1)  # The first is the default.
    threads: int | None = Field(default=None, ge=1)


@dataclass(frozen=True)
class VoiceFiles:
    graph: Path
    config: Path


def fetch(spec: ModelSpec) -> dict[str, VoiceFiles]:
    require_cpu(spec)
    names = Options.model_validate(spec.options).voices
    if spec.source in ("piper", REPOSITORY):
        return {name: _from_hub(name) for name in names or [DEFAULT_VOICE]}
    if _VOICE_NAME.fullmatch(spec.source):
        return {name: _from_hub(name) for name in [spec.source, *(names or [])]}
    return _from_disk(Path(spec.source), names)


def _from_hub(name: str) -> VoiceFiles:
    match = _VOICE_NAME.fullmatch(name)
    if not match:
        raise SetupError(f"{name!r} is not a voice of {REPOSITORY}. Those look like {DEFAULT_VOICE}.")
    locale, language, dataset, quality = match.groups()
    stem = f"{language}/{locale}/{dataset}/{quality}/{name}"
    return VoiceFiles(
        config=hub_file(REPOSITORY, f"{stem}.onnx.json"), graph=hub_file(REPOSITORY, f"{stem}.onnx")
    )


def _from_disk(source: Path, names: list[str] | None) -> dict[str, VoiceFiles]:
    graphs = {path.stem: path for path in (sorted(source.glob("*.onnx")) if source.is_dir() else [source])}
    if not graphs:
        raise SetupError(f"{source} has no NAME.onnx beside its NAME.onnx.json.")
    voices = {}
    for name in names or graphs:
        if name not in graphs:
            raise SetupError(f"{source} has no voice {name!r}. It has: {format_list(graphs)}.")
        voices[name] = VoiceFiles(graphs[name], Path(f"{graphs[name]}.json"))
        if not voices[name].config.is_file():
            raise SetupError(
                f"{voices[name].config} is missing. A voice is a NAME.onnx and its NAME.onnx.json."
            )
    return voices
