"""VoxCPM2's two language models. A position is a text token, or a patch of the VAE's latents."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from omnibus.errors import SetupError
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.layers.attention import BidirectionalAttention
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import LAST_FRAME, FrameModel
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies
from omnibus_services.tts.frame_cache import kv_cache_size
from omnibus_services.tts.voxcpm2.files import Options
from omnibus_services.tts.voxcpm2.flow import Flow

PATCH = -1  # in place of a token


class Network(FrameModel):
    def __init__(self, config: dict[str, Any], weights: Weights, options: Options) -> None:
        lm, dit, placement = config["lm_config"], config["dit_config"], weights.placement
        if lm.get("use_mup", True):
            raise SetupError("use_mup is not served. The published VoxCPM2 has it off.")
        self.width: int = lm["hidden_size"]
        self.patch_shape: tuple[int, int] = config["patch_size"], config["feat_dim"]
        layout = _layout(
            lm, lm["num_hidden_layers"], lm["num_attention_heads"], self.width, lm.get("kv_channels")
        )
        self._words = Embedding(weights.take("base_lm.embed_tokens.weight"), placement)
        self._base = Transformer(layout, weights, "base_lm")
        residual = replace(layout, layers=config["residual_lm_num_layers"])
        if config.get("residual_lm_no_rope"):
            residual = replace(residual, frequencies=None)
        self._residual = Transformer(residual, weights, "residual_lm", first_layer=layout.num_layers)
        self._levels: int = config["scalar_quantization_scale"]
        self._quantize_in, self._quantize_out = (weights.linear(f"fsq_layer.{n}_proj") for n in ("in", "out"))
        self._fuse = weights.linear("fusion_concat_proj")
        self._stop_in, self._stop_out = weights.linear("stop_proj"), weights.linear("stop_head")

        self._summary = weights.put("feat_encoder.special_token")[0]
        self._patch_in, self._patch_out = (
            weights.linear("feat_encoder.in_proj"),
            weights.linear("enc_to_lm_proj"),
        )
        self._patch_encoder = Transformer(
            _local(lm, config["encoder_config"]), weights, "feat_encoder.encoder"
        )
        self._base_out, self._residual_out = (
            weights.linear("lm_to_dit_proj"),
            weights.linear("res_to_dit_proj"),
        )
        mean_mode = bool(dit.get("dit_mean_mode"))
        self._flow = Flow(_local(lm, dit), weights, options.inference_timesteps, mean_mode)

        both = replace(layout, layers=layout.num_layers + residual.layers)
        slots, context = kv_cache_size(both, placement, options)
        self.cache = KVCache(placement, slots, both.layers, both.num_kv_heads, context, both.head_dim)
        token, patch = torch.tensor([0]), torch.zeros(1, *self.patch_shape)
        self.prefill_padding = [token, torch.zeros(1, self.width, dtype=placement.dtype)]
        self.decode_padding = [token, patch, patch, torch.ones(1), torch.tensor([False])]
        self._placement = placement

    def embed_patches(self, patches: Tensor) -> Tensor:
        latents = self._patch_in(self._placement.put(patches))
        tokens = torch.cat([self._summary.expand(len(latents), 1, -1), latents], 1)
        return self._patch_out(self._patch_encoder(tokens, BidirectionalAttention(tokens))[:, 0].contiguous())

    def read(self, attention: CachedAttention, tokens: Tensor, embedded_patches: Tensor) -> Tensor:
        return self._states(attention, tokens, embedded_patches)[1]

    def step(
        self,
        attention: CachedAttention,
        tokens: Tensor,
        patches: Tensor,
        noise: Tensor,
        guidance: Tensor,
        may_end: Tensor,
    ) -> Tensor:
        """`patches` is zero where a row has a token."""
        base, residual = self._states(attention, tokens[:, None], self.embed_patches(patches)[:, None])
        conditions = torch.cat([self._base_out(base), self._residual_out(residual)], 1)
        ends = self._stop_out(silu(self._stop_in(base))).argmax(-1) * may_end[:, None] * LAST_FRAME
        return torch.cat([ends.float(), self._flow(conditions, patches, noise, guidance).flatten(1)], 1)

    def _states(
        self, attention: CachedAttention, tokens: Tensor, embedded_patches: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_patch = (tokens == PATCH)[..., None]
        base = self._base(
            torch.where(is_patch, embedded_patches, self._words(tokens.clamp(min=0))), attention
        )
        quantized = self._quantize_out((self._quantize_in(base).tanh() * self._levels).round() / self._levels)
        base = torch.where(is_patch, quantized, base)
        return base, self._residual(self._fuse(torch.cat([base, embedded_patches * is_patch], -1)), attention)


def _local(lm: dict[str, Any], sizes: dict[str, Any]) -> TransformerConfig:
    return _layout(lm, sizes["num_layers"], sizes["num_heads"], sizes["hidden_dim"], sizes.get("kv_channels"))


def _layout(
    lm: dict[str, Any], layers: int, heads: int, width: int, head_dim: int | None
) -> TransformerConfig:
    """Unlike transformers' LongRoPE, this one chooses its factors once, for every length."""
    head_dim, scaling = head_dim or width // heads, lm["rope_scaling"]
    longest, original = lm["max_position_embeddings"], scaling["original_max_position_embeddings"]
    factors = torch.tensor(scaling["long_factor" if longest > original else "short_factor"])
    return TransformerConfig(
        layers,
        heads,
        lm["num_key_value_heads"],
        head_dim,
        lm["rms_norm_eps"],
        rotary_frequencies(lm["rope_theta"], head_dim) / factors,
        rotary_scale=math.sqrt(1 + math.log(longest / original) / math.log(original)),
    )
