"""Finds a checkpoint of Ming-TTS's mixture of experts on disk, or downloads it."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_files, network_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "inclusionAI/Ming-omni-tts-16.8B-A3B"

Options = FrameOptions


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "ming-moe" else spec.source
    checkpoint_files(
        source, "tokenizer.json", "campplus.onnx"
    )  # A missing one shows before the long download.
    return network_folder(source)
