"""Finds a MOSS-TTS checkpoint and its codec on disk, or downloads them."""

import json
from pathlib import Path
from typing import Any

from omnibus.errors import SetupError
from omnibus_services.checkpoints import checkpoint_file, checkpoint_folder, network_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import ProfileOptions

REPOSITORY = "OpenMOSS-Team/MOSS-TTS-v1.5"
_CODEC = "OpenMOSS-Team/MOSS-Audio-Tokenizer"


class Options(ProfileOptions):
    codec: str | None = None  # This hub id or folder replaces the variant's own codec.


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "moss-tts" else spec.source
    config = json.loads(checkpoint_file(source, "config.json").read_bytes())
    if config.get("local_num_layers"):
        raise SetupError(
            "The first local transformer is not served. Serve OpenMOSS-Team/MOSS-TTS-Local-Transformer-v1.5."
        )
    folder = checkpoint_folder(source, ["tokenizer.json"])
    codec_folder(folder, config, Options.model_validate(spec.options))
    return folder


def is_local(config: dict[str, Any]) -> bool:
    return bool(config["model_type"] == "moss_tts_local")


def codec_folder(checkpoint: Path, config: dict[str, Any], options: Options) -> Path:
    bundled = checkpoint / "audio_tokenizer"
    own = str(bundled) if bundled.is_dir() else f"{_CODEC}-v2" if is_local(config) else _CODEC
    return network_folder(options.codec or own)
