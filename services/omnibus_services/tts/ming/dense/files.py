"""Finds a Ming-TTS checkpoint on disk, or downloads it."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "inclusionAI/Ming-omni-tts-0.5B"

Options = FrameOptions


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "ming-tts" else spec.source
    return checkpoint_folder(source, ["tokenizer.json"], ["campplus.onnx"])
