"""Finds the part of the checkpoint that one stage needs, or downloads it."""

from pathlib import Path

from omnibus.errors import SetupError
from omnibus_services.checkpoints import checkpoint_file, checkpoint_files, checkpoint_folder
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.options import ThinkerOptions

REPOSITORY = "naver-hyperclovax/HyperCLOVAX-SEED-Omni-8B"
FIXED_VOICES, CLONING = "NCCosybigvganDecoder.mar", "NCZSCosybigvganDecoder.mar"
_VISION = "decoder/vision"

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
            for name in (FIXED_VOICES, CLONING):
                if not (archive := checkpoint_file(source, f"decoder/audio/{name}")).is_file():
                    raise SetupError(f"There is no {archive}. Download it again.")
            return archive.parent
    return checkpoint_folder(source, ["tokenizer.json"], ["preprocessor_config.json"])
