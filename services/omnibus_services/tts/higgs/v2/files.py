"""Finds a Higgs Audio v2 checkpoint and its codec on disk, or downloads them."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_folder, network_folder
from omnibus_services.hub import Checkpoint
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import ProfileOptions

REPOSITORY = "bosonai/higgs-audio-v2-generation-3B-base"
CODEC_FOLDER = "audio_tokenizer"


class Options(ProfileOptions):
    codec: str = "bosonai/higgs-audio-v2-tokenizer"


def fetch(spec: ModelSpec) -> Path:
    folder = checkpoint_folder(REPOSITORY if spec.source == "higgs-v2" else spec.source, ["tokenizer.json"])
    codec_folder(folder, Options.model_validate(spec.options))
    return folder


def codec_folder(checkpoint: Path, options: Options) -> Path:
    source = str(checkpoint) if (checkpoint / CODEC_FOLDER).is_dir() else options.codec
    listing = Checkpoint(source)
    listing.fetch_listing()
    return network_folder(source, CODEC_FOLDER if listing.find(f"{CODEC_FOLDER}/config.json") else "")
