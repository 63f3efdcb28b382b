"""Finds a MOSS-TTS-Realtime checkpoint and its codec on disk, or downloads them."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.moss_tts.files import CodecOptions, codec_folder

REPOSITORY = "OpenMOSS-Team/MOSS-TTS-Realtime"
Options = CodecOptions


def fetch(spec: ModelSpec) -> Path:
    folder = checkpoint_folder(
        REPOSITORY if spec.source == "moss-realtime" else spec.source, ["tokenizer.json"]
    )
    codec_folder(folder, Options.model_validate(spec.options))
    return folder
