"""Finds Kokoro's graph, vocabulary and voices on disk, or downloads them."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from omnibus.errors import SetupError, format_list
from omnibus_services.hub import hub_file
from omnibus_services.spec import ModelSpec, require_cpu

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"

# A voice's first letter tells its language, as espeak-ng calls it. The Japanese and Chinese
# voices were trained on another phonemizer's output, so they are left out.
ESPEAK_VOICES = {"a": "en-us", "b": "en", "e": "es", "f": "fr", "h": "hi", "i": "it", "p": "pt-br"}
_UNSUPPORTED_PREFIXES = ("jf_", "jm_", "zf_", "zm_")
_HUB_VOICES = {
    "af": "heart alloy aoede bella jessica kore nicole nova river sarah sky",
    "am": "adam echo eric fenrir liam michael onyx puck santa",
    "bf": "alice emma isabella lily",
    "bm": "daniel fable george lewis",
    "ef": "dora",
    "em": "alex santa",
    "ff": "siwis",
    "hf": "alpha beta",
    "hm": "omega psi",
    "if": "sara",
    "im": "nicola",
    "pf": "dora",
    "pm": "alex santa",
}
HUB_VOICES = [f"{prefix}_{name}" for prefix, names in _HUB_VOICES.items() for name in names.split()]


class Options(BaseModel):
    voices: list[str] | None = Field(default=None, min_length=1)  # The first is the default.
    voices_dir: Path | None = None
    custom_voice_dir: Path | None = None
    first_piece: int = Field(default=32, ge=30)  # This is in phonemes.
    threads: int | None = Field(default=None, ge=1)


@dataclass(frozen=True)
class Files:
    graph: Path
    tokenizer: Path
    voices: dict[str, Path]


def fetch(spec: ModelSpec) -> Files:
    require_cpu(spec)
    options = Options.model_validate(spec.options)
    folder = None if spec.source in ("kokoro", REPOSITORY) else Path(spec.source)

    def file(name: str) -> Path:
        if folder and not (folder / name).is_file():
            raise SetupError(f"{folder} has no {name}. It needs the layout of {REPOSITORY}.")
        return folder / name if folder else hub_file(REPOSITORY, name)

    if voices_dir := options.voices_dir or (folder and folder / "voices"):
        voices = _find_voices(voices_dir, options.voices)
    else:
        voices = {name: file(f"voices/{name}.bin") for name in options.voices or HUB_VOICES}
    for name in voices:
        if name.startswith(_UNSUPPORTED_PREFIXES):
            raise SetupError(f"{name}: Kokoro's Japanese and Chinese voices are not served. Leave it out.")
    return Files(voices=voices, tokenizer=file("tokenizer.json"), graph=file("onnx/model.onnx"))


def _find_voices(folder: Path, names: list[str] | None) -> dict[str, Path]:
    found = {path.stem: path for path in folder.glob("*.bin")}
    if not found:
        raise SetupError(f"{folder} holds no voices. Kokoro's are files such as af_heart.bin.")
    for name in set(names or ()) - found.keys():
        raise SetupError(f"{folder} has no voice {name!r}. It has: {format_list(found)}.")
    served = [name for name in found if not name.startswith(_UNSUPPORTED_PREFIXES)]
    return {
        name: found[name] for name in names or sorted(served, key=lambda name: (name != HUB_VOICES[0], name))
    }
