"""Finds an Audex checkpoint on disk, or downloads the parts of it that speech needs."""

import glob
import json
from pathlib import Path

from omnibus.errors import SetupError
from omnibus_services.checkpoints import network_folder, weight_files
from omnibus_services.hub import Checkpoint
from omnibus_services.spec import ModelSpec, explain_load_errors
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "nvidia/Nemotron-Labs-Audex-2B"
LM_FOLDER, DECODER_FOLDER = "checkpoint_folder_audiogen", "audex_causal_speech_decoder"
_SHARDS_FOLDER = "checkpoint_folder_full"

Options = FrameOptions


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "audex" else spec.source
    folder = fetch_lm(source)
    network_folder(source, DECODER_FOLDER)
    return folder


def fetch_lm(source: str) -> Path:
    checkpoint = Checkpoint(source)
    checkpoint.fetch(checkpoint.require(f"{LM_FOLDER}/config.json"))
    file = checkpoint.folder / LM_FOLDER / "config.json"
    with explain_load_errors(file, "JSON"):
        architectures = json.loads(file.read_bytes())["architectures"]
    if architectures != ["NemotronDenseForCausalLM"]:
        raise SetupError(
            f"{source} is a {', '.join(architectures)}. Audex 30B, with its Mamba layers, is not served. "
            f"Serve {REPOSITORY}."
        )
    for name in ("tokenizer.json", "model.safetensors.index.json"):
        checkpoint.fetch(checkpoint.require(f"{LM_FOLDER}/{name}"))
    shards = (file.relative_to(checkpoint.folder).as_posix() for file in lm_shards(checkpoint.folder))
    return checkpoint.fetch([name for shard in shards for name in checkpoint.require(glob.escape(shard))])


def lm_shards(folder: Path) -> list[Path]:
    """The LM's index names shards of the full model, which are published only in that model's folder."""
    files = weight_files(folder / LM_FOLDER)
    return [file if file.exists() else folder / _SHARDS_FOLDER / file.name for file in files]
