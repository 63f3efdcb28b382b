"""Finds a VoxCPM2 checkpoint on disk, or downloads it."""

from pathlib import Path

from pydantic import Field

from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import ProfileOptions

REPOSITORY = "openbmb/VoxCPM2"
VAE_FILES = ["audiovae.safetensors", "audiovae.pth"]  # A checkpoint has one of these.


class Options(ProfileOptions):
    # The flow's solver takes this many steps for each patch.
    inference_timesteps: int = Field(default=10, ge=2, le=100)


def fetch(spec: ModelSpec) -> Path:
    return checkpoint_folder(
        REPOSITORY if spec.source == "voxcpm2" else spec.source, VAE_FILES, ["tokenizer.json"]
    )
