"""Finds a Higgs Audio v2 checkpoint and its codec on disk, or downloads them."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_folder, network_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import ProfileOptions

REPOSITORY = "bosonai/higgs-audio-v2-generation-3B-base"
CODEC_FOLDER = "audio_tokenizer"


class Options(ProfileOptions):
    # This repository has the codec in transformers' layout, which the codec's own repository is said to lack.
    codec: str = "k2-fsa/OmniVoice"


def fetch(spec: ModelSpec) -> Path:
    folder = checkpoint_folder(REPOSITORY if spec.source == "higgs-v2" else spec.source, ["tokenizer.json"])
    codec_folder(folder, Options.model_validate(spec.options))
    return folder


def codec_folder(checkpoint: Path, options: Options) -> Path:
    source = str(checkpoint) if (checkpoint / CODEC_FOLDER).is_dir() else options.codec
    is_bare = Path(source).is_dir() and not Path(source, CODEC_FOLDER).is_dir()
    return network_folder(source, "" if is_bare else CODEC_FOLDER)
