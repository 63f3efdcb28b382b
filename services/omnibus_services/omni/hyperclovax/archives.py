"""Reads the makers' TorchServe archives, of which no code is ever run."""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights

# What the makers' class takes where a config is silent.
_DEFAULTS = {"causal": True, "use_tanh_at_final": True, "finetune": False, "sampling_rate": 24_000}


@dataclass(frozen=True)
class Archive:
    config: dict[str, Any]
    weights: Weights
    speakers: list[str]  # by the row of their vector


def read_archive(path: Path, placement: Placement) -> Archive:
    with zipfile.ZipFile(path) as archive:
        member = json.loads(archive.read("MAR-INF/MANIFEST.json"))["model"]["serializedFile"]
        saved = torch.load(io.BytesIO(archive.read(member)), map_location="cpu", weights_only=True)
        config = _DEFAULTS | json.loads(archive.read("config.json"))
        speakers = archive.read("spk_list.txt").decode("utf-8-sig").split() if config["finetune"] else []
    return Archive(config, Weights(path, placement, saved["generator"]), speakers)
