"""Implements VoxCPM2's two language models. A position is a text token, or a patch of the VAE's latents."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from omnibus.errors import SetupError
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import BidirectionalAttention
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.model import LAST_FRAME, StepOutput
from omnibus_services.engine.runner.speech_engine import FrameModel
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies
from omnibus_services.tts.voxcpm2.files import Options
from omnibus_services.tts.voxcpm2.flow import VoxCPM2Flow

AUDIO_TOKEN = -1  # This takes the place of a token where a position holds a patch.


class VoxCPM2Network(FrameModel):
    def __init__(self, config: dict[str, Any], weights: Weights, options: Options) -> None:
        lm, dit, placement = config["lm_config"], config["dit_config"], weights.placement
        if lm.get("use_mup", True):
            raise SetupError("use_mup is not served. The published VoxCPM2 has it off.")
        self.width: int = lm["hidden_size"]
        self.patch_shape: tuple[int, int] = config["patch_size"], config["feat_dim"]
        transformer_config = _transformer_config(
            lm, lm["num_hidden_layers"], lm["num_attention_heads"], self.width, lm.get("kv_channels")
        )
        self._embed_tokens = Embedding(weights.take("base_lm.embed_tokens.weight"), placement)
        self._base = Transformer(transformer_config, weights, "base_lm", cached=True)
        residual = replace(transformer_config, num_layers=config["residual_lm_num_layers"])
        if config.get("residual_lm_no_rope"):
            residual = replace(residual, frequencies=None)
        self._residual = Transformer(
            residual, weights, "residual_lm", first_layer=transformer_config.num_layers, cached=True
        )
        self._levels: int = config["scalar_quantization_scale"]
        self._quantize_in, self._quantize_out = (weights.linear(f"fsq_layer.{n}_proj") for n in ("in", "out"))
        self._fuse = weights.linear("fusion_concat_proj")
        self._stop_proj, self._stop_head = weights.linear("stop_proj"), weights.linear("stop_head")

        self._cls_token = weights.put("feat_encoder.special_token")[0]
        self._patch_in = weights.linear("feat_encoder.in_proj")
        self._patch_out = weights.linear("enc_to_lm_proj")
        self._patch_encoder = Transformer(
            _local_config(lm, config["encoder_config"]), weights, "feat_encoder.encoder"
        )
        self._base_out = weights.linear("lm_to_dit_proj")
        self._residual_out = weights.linear("res_to_dit_proj")
        mean_mode = bool(dit.get("dit_mean_mode"))
        self._flow = VoxCPM2Flow(_local_config(lm, dit), weights, options.inference_timesteps, mean_mode)

        self.cache_shape = replace(
            transformer_config, num_layers=transformer_config.num_layers + residual.num_layers
        )
        self.history_shape = (1, math.prod(self.patch_shape))
        self.prefill_padding = {
            "tokens": torch.tensor(0),
            "embedded_patches": torch.zeros(self.width, dtype=placement.dtype),
        }
        self.decode_padding = {
            "tokens": 0,
            # The reference implementation draws its noise in this shape.
            "normal": np.zeros(self.patch_shape[::-1], np.float32),
            "guidance_scale": np.float32(1),
            "may_end": False,
        }
        self._placement = placement

    def embed_patches(self, patches: Tensor) -> Tensor:
        latents = self._patch_in(self._placement.put(patches))
        tokens = torch.cat([self._cls_token.expand(len(latents), 1, -1), latents], 1)
        return self._patch_out(self._patch_encoder(tokens, BidirectionalAttention(tokens))[:, 0].contiguous())

    def read(self, attention: CachedAttention, tokens: Tensor, embedded_patches: Tensor) -> Tensor:
        return self._hidden_states(attention, tokens, embedded_patches)[1]

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        tokens: Tensor,
        normal: Tensor,
        guidance_scale: Tensor,
        may_end: Tensor,
    ) -> StepOutput:
        """`history` is zero where a row has a text token."""
        patches = history.view(-1, *self.patch_shape)
        base, residual = self._hidden_states(attention, tokens[:, None], self.embed_patches(patches)[:, None])
        conditions = torch.cat([self._base_out(base), self._residual_out(residual)], 1)
        finish_flag = self._stop_head(silu(self._stop_proj(base)))[:, 0].argmax(-1) * may_end * LAST_FRAME
        patch = self._flow(conditions, patches, normal.mT.contiguous(), guidance_scale)
        return StepOutput(patch.flatten(1), residual, finish_flag)

    def _hidden_states(
        self, attention: CachedAttention, tokens: Tensor, embedded_patches: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_patch = (tokens == AUDIO_TOKEN)[..., None]
        base = self._base(
            torch.where(is_patch, embedded_patches, self._embed_tokens(tokens.clamp(min=0))), attention
        )
        quantized = self._quantize_out((self._quantize_in(base).tanh() * self._levels).round() / self._levels)
        base = torch.where(is_patch, quantized, base)
        return base, self._residual(self._fuse(torch.cat([base, embedded_patches * is_patch], -1)), attention)


def _local_config(lm: dict[str, Any], sizes: dict[str, Any]) -> TransformerConfig:
    return _transformer_config(
        lm, sizes["num_layers"], sizes["num_heads"], sizes["hidden_dim"], sizes.get("kv_channels")
    )


def _transformer_config(
    lm: dict[str, Any], layers: int, heads: int, width: int, head_dim: int | None
) -> TransformerConfig:
    """Build a config with LongRoPE. Unlike transformers, it uses the same factors at every length."""
    head_dim, scaling = head_dim or width // heads, lm["rope_scaling"]
    max_positions, original = lm["max_position_embeddings"], scaling["original_max_position_embeddings"]
    factors = torch.tensor(scaling["long_factor" if max_positions > original else "short_factor"])
    return TransformerConfig(
        layers,
        heads,
        lm["num_key_value_heads"],
        head_dim,
        lm["rms_norm_eps"],
        rotary_frequencies(lm["rope_theta"], head_dim) / factors,
        rotary_scale=math.sqrt(1 + math.log(max_positions / original) / math.log(original)),
        max_positions=max_positions,
    )
