"""Finds a MOSS-TTS-Nano checkpoint and its codec on disk, or downloads them."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_files
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.moss_tts.files import CodecOptions, codec_folder

REPOSITORY, CODEC = "OpenMOSS-Team/MOSS-TTS-Nano-100M", "OpenMOSS-Team/MOSS-Audio-Tokenizer-Nano"
WEIGHTS, TOKENIZER = "pytorch_model.bin", "tokenizer.model"
Options = CodecOptions


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "moss-nano" else spec.source
    folder = checkpoint_files(source, "config.json", WEIGHTS, TOKENIZER)
    codec_folder(folder, Options.model_validate(spec.options), CODEC)
    return folder
