"""Finds a Voxtral TTS checkpoint on disk, or downloads it."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_files
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "mistralai/Voxtral-4B-TTS-2603"
WEIGHTS = "consolidated.safetensors"

Options = FrameOptions


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "voxtral-tts" else spec.source
    return checkpoint_files(source, "tekken.json", WEIGHTS, "voice_embedding/*.pt", config="params.json")
