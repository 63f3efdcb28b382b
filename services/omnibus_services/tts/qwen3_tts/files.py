"""Finds a Qwen3-TTS checkpoint on disk, or downloads it."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import ProfileOptions

REPOSITORY = "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice"
CODEC_FOLDER = "speech_tokenizer"

Options = ProfileOptions


def fetch(spec: ModelSpec) -> Path:
    codec = [f"{CODEC_FOLDER}/config.json"], [f"{CODEC_FOLDER}/model.safetensors"]
    return checkpoint_folder(REPOSITORY if spec.source == "qwen3-tts" else spec.source, *codec)
