"""A picture enters the prompt twice: as TA-Tok's codes, and as a Qwen2.5-VL encoder's vectors."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn.functional import linear, normalize
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

from omnibus.errors import invalid_field
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.omni.hyperclovax.aspect_ratios import GRID, nearest_ratio
from omnibus_services.runtime.jobs import Call

_NAME = "model.discrete_vision_model"
_SIDE, _PATCH, _HEADS = 384, 14, 16  # SigLIP's, which the checkpoint's config leaves out
# These rebuild a picture from its codes, or come after the layer that the codes are taken from.
_UNUSED = (
    "decoder.",
    "decode_task_layer.",
    "bottleneck.out_linear.",
    "encoder.head.",
    "encoder.post_layernorm.",
)


@dataclass(frozen=True)
class Picture:
    square: Tensor
    patches: Tensor
    grid: Tensor
    ratio: str


class Seeing:
    def __init__(self, folder: Path, config: dict[str, Any], weights: Weights) -> None:
        sizes = qwen.Qwen2_5_VLVisionConfig(**config["vision_config"], attn_implementation="sdpa")
        self._placement = weights.placement
        self._processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        self._encoder = weights.network(
            "model.vision_model", partial(qwen.Qwen2_5_VisionTransformerPretrainedModel, sizes)
        )
        self._project = weights.linear("model.mm_projector")

        self._siglip = _siglip(weights)
        self._shift, self._scale = (weights.put(f"{_NAME}.scale_layer.{part}") for part in ("shift", "scale"))
        self._task, self._narrow = (
            weights.linear(f"{_NAME}.{n}") for n in ("encode_task_layer.0", "bottleneck.in_linear")
        )
        book = (
            f"{_NAME}.bottleneck.regularizer.embedding{part}"
            for part in (".weight", "_proj.weight", "_proj.bias")
        )
        self._book = normalize(
            linear(*(weights.take(name).to(self._placement.device).float() for name in book))
        )
        weights.skip(*(f"{_NAME}.{part}" for part in _UNUSED))

    def prepared(self, image: Image.Image) -> Picture:
        """Blocks."""
        try:
            patched = self._processor(image, return_tensors="pt")
        except ValueError:
            raise invalid_field(
                "messages", "A picture's sides may differ by 200 times at most. Crop it."
            ) from None
        square = torch.from_numpy(np.array(image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)))
        return Picture(
            square.permute(2, 0, 1)[None] / 255,
            patched.pixel_values,
            patched.image_grid_thw,
            nearest_ratio(*image.size),
        )

    def lengths(self, picture: Picture) -> tuple[int, int]:
        """How many tokens its codes take, with their marks, and how many vectors."""
        return GRID * (GRID + 1) + 2, len(picture.patches) // self._encoder.spatial_merge_size**2

    def encode(self, picture: Picture) -> Generator[Call, Any, tuple[list[int], Tensor]]:
        return (yield Call(self._codes, picture)), (yield Call(self._vectors, picture))

    @torch.inference_mode()
    def _codes(self, picture: Picture) -> list[int]:
        """The nearest, where the makers draw one, so that a seed repeats."""
        pixels = (self._placement.put(picture.square) - self._shift) / self._scale
        hidden = self._siglip.encoder(self._siglip.embeddings(pixels)).last_hidden_state[0]
        codes: list[int] = (
            (self._narrow(self._task(hidden).tanh()).float() @ self._book.T).argmax(-1).tolist()
        )
        return codes

    @torch.inference_mode()
    def _vectors(self, picture: Picture) -> Tensor:
        patches, grid = self._placement.put(picture.patches), picture.grid.to(self._placement.device)
        return self._project(self._encoder(patches, grid).pooler_output)


def _siglip(weights: Weights) -> Any:
    """Without its last layer."""
    layer, layers = f"{_NAME}.encoder.encoder.layers", 0
    while f"{layer}.{layers + 1}.mlp.fc1.weight" in weights:
        layers += 1
    weights.skip(f"{layer}.{layers}.")
    inner, width = weights.take(f"{layer}.0.mlp.fc1.weight").shape

    def build() -> Any:
        config = transformers.SiglipVisionConfig(
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=_HEADS,
            image_size=_SIDE,
            patch_size=_PATCH,
            vision_use_head=False,
        )
        network = transformers.SiglipVisionModel(config)
        del network.post_layernorm
        return network

    return weights.network(f"{_NAME}.encoder", build)
