"""Finds a MOSS-TTS checkpoint and its codec on disk, or downloads them."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from omnibus.errors import SetupError
from omnibus_services.checkpoints import checkpoint_file, checkpoint_folder, network_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import ProfileOptions

REPOSITORY = "OpenMOSS-Team/MOSS-TTS-v1.5"
CODEC = "OpenMOSS-Team/MOSS-Audio-Tokenizer"
_NAMES = {"ttsd": r"ttsd(?![a-z])", "voice-generator": r"voice.?generator", "sound-effect": r"sound.?effect"}
_TUNED_CODEBOOKS = 16  # Those three have this many, and MOSS-TTS has twice as many.


class CodecOptions(ProfileOptions):
    codec: str | None = None  # This hub id or folder replaces the model's own codec.


class Options(CodecOptions):
    variant: Literal["tts", "ttsd", "voice-generator", "sound-effect"] | None = None


def fetch(spec: ModelSpec) -> Path:
    if _read_config(_source(spec)).get("local_num_layers"):
        raise SetupError(
            "The first local transformer is not served. Serve OpenMOSS-Team/MOSS-TTS-Local-Transformer-v1.5."
        )
    variant_of(spec)
    folder = checkpoint_folder(_source(spec), ["tokenizer.json"])
    codec_folder(folder, Options.model_validate(spec.options))
    return folder


def variant_of(spec: ModelSpec) -> str:
    """The models with a delay pattern have the same layout, so only a name or the option tells them apart."""
    config, path = _read_config(_source(spec)), Path(spec.source).resolve()
    # In the hub's cache, a checkpoint lies two levels below its name.
    name = f"{Path(spec.source).name} {(path.parents[1] if path.parent.name == 'snapshots' else path).name}"
    chosen: str | None = Options.model_validate(spec.options).variant
    if is_local(config):
        if chosen not in (None, "tts"):
            raise SetupError(
                f"{spec.source} has a local transformer, so it is no {chosen}. Leave `variant` out."
            )
        return "tts"
    variant = chosen or next(
        (each for each, pattern in _NAMES.items() if re.search(pattern, name.lower())), None
    )
    if not variant and config["n_vq"] == _TUNED_CODEBOOKS:
        raise SetupError(
            f"The name of {spec.source} does not say which MOSS model it is. Give the folder its published "
            f"name, or set the option `variant` to one of: tts, {', '.join(_NAMES)}."
        )
    return variant or "tts"


def is_local(config: dict[str, Any]) -> bool:
    return bool(config["model_type"] == "moss_tts_local")


def codec_folder(checkpoint: Path, options: CodecOptions, repository: str = CODEC) -> Path:
    if (bundled := checkpoint / "audio_tokenizer").is_dir():
        repository = str(bundled)
    elif is_local(_read_config(str(checkpoint))):
        repository += "-v2"
    return network_folder(options.codec or repository)


def _source(spec: ModelSpec) -> str:
    return REPOSITORY if spec.source == "moss-tts" else spec.source


def _read_config(source: str) -> Any:
    return json.loads(checkpoint_file(source, "config.json").read_bytes())
