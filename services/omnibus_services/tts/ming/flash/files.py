"""Finds the talker of a Ming-flash-omni checkpoint on disk, or downloads that part alone."""

import glob
import json
from pathlib import Path

from omnibus.errors import SetupError
from omnibus_services.checkpoints import checkpoint_files, network_folder
from omnibus_services.spec import ModelSpec, explain_load_errors
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "inclusionAI/Ming-flash-omni-2.0"
_PRESETS = "data/voice_name.json"

Options = FrameOptions


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "ming-flash" else spec.source
    folder = network_folder(source, "talker")
    network_folder(source, "talker/vae")
    names = ("talker/llm/config.json", "talker/llm/tokenizer.json", "talker/campplus.onnx")
    checkpoint_files(source, *names, optional=[f"talker/{_PRESETS}"])
    checkpoint_files(source, *(glob.escape(f"talker/{clip}") for clip, _ in read_presets(folder).values()))
    return folder.parent


def read_presets(folder: Path) -> dict[str, tuple[str, str]]:
    """Return each built-in voice's clip, as a path within the talker's folder, and its transcript."""
    if not (path := folder / _PRESETS).exists():
        return {}
    with explain_load_errors(path, "a list of voices"):
        entries = json.loads(path.read_bytes())
        presets = {name: (entry["prompt_wav_path"], entry["prompt_text"]) for name, entry in entries.items()}
    for name, (clip, _) in presets.items():
        if Path(clip).is_absolute() or ".." in Path(clip).parts:
            raise SetupError(f"{path} puts the clip of {name!r} outside {folder}. Move it inside.")
    return presets
