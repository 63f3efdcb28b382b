"""Finds the part of the checkpoint that one stage needs, or downloads it."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_files, checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.options import ThinkerOptions

REPOSITORY = "naver-hyperclovax/HyperCLOVAX-SEED-Omni-8B"
FIXED_VOICES, CLONING = "NCCosybigvganDecoder.mar", "NCZSCosybigvganDecoder.mar"
_AUDIO, _VISION = "decoder/audio", "decoder/vision"

Options = ThinkerOptions


def fetch(spec: ModelSpec) -> Path:
    """Return the folder that the stage loads from. The pipeline needs no files."""
    source = REPOSITORY if spec.source == "hyperclovax" else spec.source
    match spec.stage:
        case "pipeline":
            return Path()
        case "image-decoder":
            needed = [f"{_VISION}/{part}/*.safetensors" for part in ("transformer", "token_embedder", "vae")]
            optional = [f"{_VISION}/transformer2/*.safetensors", f"{_VISION}/*/*.json"]
            scheduler = f"{_VISION}/scheduler/*.json"
            return checkpoint_files(source, scheduler, *needed, optional=optional) / _VISION
        case "audio-decoder":
            archives = (f"{_AUDIO}/{name}" for name in (FIXED_VOICES, CLONING))
            return checkpoint_files(source, *archives) / _AUDIO
    return checkpoint_folder(source, ["tokenizer.json"], ["preprocessor_config.json"])
