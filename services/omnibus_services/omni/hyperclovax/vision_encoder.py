"""Encodes an image for the prompt in two ways: as TA-Tok codes, and as Qwen2.5-VL embeddings."""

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

_PREFIX = "model.discrete_vision_model"
# These are SigLIP's sizes, which the checkpoint's config omits.
_SIDE, _PATCH, _HEADS = 384, 14, 16
# These tensors reconstruct an image from its codes, or follow the layer that the codes are taken from.
_UNUSED = (
    "decoder.",
    "decode_task_layer.",
    "bottleneck.out_linear.",
    "encoder.head.",
    "encoder.post_layernorm.",
)


@dataclass(frozen=True)
class ImageInputs:
    square: Tensor
    patches: Tensor
    grid: Tensor
    ratio: str


class VisionEncoder:
    def __init__(self, folder: Path, config: dict[str, Any], weights: Weights) -> None:
        encoder_config = qwen.Qwen2_5_VLVisionConfig(**config["vision_config"], attn_implementation="sdpa")
        self._placement = weights.placement
        self._processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        self._encoder = weights.network(
            "model.vision_model", partial(qwen.Qwen2_5_VisionTransformerPretrainedModel, encoder_config)
        )
        self._project = weights.linear("model.mm_projector")

        self._siglip = _load_siglip(weights)
        self._shift, self._scale = (
            weights.put(f"{_PREFIX}.scale_layer.{part}") for part in ("shift", "scale")
        )
        self._task_layer, self._bottleneck = (
            weights.linear(f"{_PREFIX}.{n}") for n in ("encode_task_layer.0", "bottleneck.in_linear")
        )
        codebook_names = (
            f"{_PREFIX}.bottleneck.regularizer.embedding{part}"
            for part in (".weight", "_proj.weight", "_proj.bias")
        )
        self._codebook = normalize(
            linear(*(weights.take(name).to(self._placement.device).float() for name in codebook_names))
        )
        weights.skip(*(f"{_PREFIX}.{part}" for part in _UNUSED))

    def preprocess(self, image: Image.Image) -> ImageInputs:
        """Resize and patch an image for both encoders. This blocks."""
        try:
            patched = self._processor(image, return_tensors="pt")
        except ValueError:
            raise invalid_field(
                "messages", "An image's sides may differ by 200 times at most. Crop it."
            ) from None
        square = torch.from_numpy(np.array(image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)))
        return ImageInputs(
            square.permute(2, 0, 1)[None] / 255,
            patched.pixel_values,
            patched.image_grid_thw,
            nearest_ratio(*image.size),
        )

    def token_counts(self, inputs: ImageInputs) -> tuple[int, int]:
        """Return the number of code tokens, including their markers, and the number of embeddings."""
        return GRID * (GRID + 1) + 2, len(inputs.patches) // self._encoder.spatial_merge_size**2

    def encode(self, inputs: ImageInputs) -> Generator[Call, Any, tuple[list[int], Tensor]]:
        return (yield Call(self._tokenize, inputs)), (yield Call(self._embed, inputs))

    @torch.inference_mode()
    def _tokenize(self, inputs: ImageInputs) -> list[int]:
        """Take the nearest codes, where the reference implementation samples them, so that a seed repeats."""
        pixels = (self._placement.put(inputs.square) - self._shift) / self._scale
        hidden = self._siglip.encoder(self._siglip.embeddings(pixels)).last_hidden_state[0]
        codes: list[int] = (
            (self._bottleneck(self._task_layer(hidden).tanh()).float() @ self._codebook.T).argmax(-1).tolist()
        )
        return codes

    @torch.inference_mode()
    def _embed(self, inputs: ImageInputs) -> Tensor:
        patches, grid = self._placement.put(inputs.patches), inputs.grid.to(self._placement.device)
        return self._project(self._encoder(patches, grid).pooler_output)


def _load_siglip(weights: Weights) -> Any:
    """Load SigLIP without its last layer."""
    layer, layers = f"{_PREFIX}.encoder.encoder.layers", 0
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

    return weights.network(f"{_PREFIX}.encoder", build)
