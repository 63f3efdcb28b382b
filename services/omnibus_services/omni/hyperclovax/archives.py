"""Reads the checkpoint's TorchServe archives without running any of their code."""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.spec import explain_load_errors

# The reference implementation has these defaults for keys that a config omits.
_DEFAULTS = {"causal": True, "use_tanh_at_final": True, "finetune": False, "sampling_rate": 24_000}


@dataclass(frozen=True)
class TorchServeArchive:
    config: dict[str, Any]
    weights: Weights
    speakers: list[str]  # They are in the order of the speaker embedding's rows.


def read_archive(path: Path, placement: Placement) -> TorchServeArchive:
    with explain_load_errors(path, "a TorchServe archive"), zipfile.ZipFile(path) as archive:
        member = json.loads(archive.read("MAR-INF/MANIFEST.json"))["model"]["serializedFile"]
        saved = torch.load(io.BytesIO(archive.read(member)), map_location="cpu", weights_only=True)
        config = _DEFAULTS | json.loads(archive.read("config.json"))
        speakers = archive.read("spk_list.txt").decode("utf-8-sig").split() if config["finetune"] else []
    return TorchServeArchive(config, Weights(path, placement, saved["generator"]), speakers)
