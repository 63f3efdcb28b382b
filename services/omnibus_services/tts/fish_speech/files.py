"""Finds a Fish Speech S2 checkpoint on disk, or downloads it."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import ProfileOptions

REPOSITORY = "fishaudio/s2-pro"
CODEC = "codec.pth"

Options = ProfileOptions


def fetch(spec: ModelSpec) -> Path:
    return checkpoint_folder(
        REPOSITORY if spec.source == "fish-speech" else spec.source, ["tokenizer.json"], [CODEC]
    )
