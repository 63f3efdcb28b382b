"""Runs diffusers' transformer and VAE without repeating the work that is the same at every step."""

from typing import Any

import torch
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils import remove_weight_norm

from omnibus_services.engine.codec.chunked_decode import ChunkLayer, wrap_modules


class StableAudioDiT:
    """Splits `StableAudioDiTModel` into the work done once for a request and the work done at each step."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._head_dim = model.config.attention_head_dim
        positions = 1 + model.config.sample_size
        angles = get_1d_rotary_pos_embed(
            self._head_dim // 2, positions, use_real=True, repeat_interleave_real=False
        )
        self._rotary = tuple(table.to(model.device) for table in angles)

    def condition(self, context: Tensor, timing: Tensor) -> tuple[Tensor, Tensor]:
        """Return the global token that starts the sequence, and each block's cross-attention KV."""
        context = self._model.cross_attention_proj(context)
        cross_kv = [
            torch.stack(
                [self._split_heads(block.attn2.to_k(context)), self._split_heads(block.attn2.to_v(context))],
                1,
            )
            for block in self._model.transformer_blocks
        ]
        return self._model.global_proj(timing), torch.stack(cross_kv, 1)

    def step(self, latents: Tensor, timesteps: Tensor, global_token: Tensor, cross_kv: Tensor) -> Tensor:
        model = self._model
        global_token = (
            global_token + model.timestep_proj(model.time_proj(timesteps.to(latents.dtype)))[:, None]
        )
        hidden = model.proj_in((model.preprocess_conv(latents) + latents).transpose(1, 2))
        hidden = torch.cat([global_token, hidden], 1)
        for block, block_kv in zip(model.transformer_blocks, cross_kv.unbind(1), strict=True):
            hidden += block.attn1(block.norm1(hidden), rotary_emb=self._rotary)
            queries = self._split_heads(block.attn2.to_q(block.norm2(hidden)))
            keys, values = block_kv.unbind(1)
            attended = scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
            hidden += block.attn2.to_out[0](attended.transpose(1, 2).flatten(2))
            hidden += block.ff(block.norm3(hidden))
        hidden = model.proj_out(hidden[:, 1:]).transpose(1, 2)
        prediction: Tensor = model.postprocess_conv(hidden) + hidden
        return prediction

    def _split_heads(self, projected: Tensor) -> Tensor:
        return projected.view(*projected.shape[:2], -1, self._head_dim).transpose(1, 2)


def decoder_layers(decoder: Any) -> list[ChunkLayer]:
    """Split an `OobleckDecoder` into layers, and fold its weight norm once instead of at every call."""
    for module in decoder.modules():
        if hasattr(module, "weight_g"):
            remove_weight_norm(module)
    layers = [wrap_modules(decoder.conv1)]
    for block in decoder.block:
        layers += [
            wrap_modules(block.snake1, block.conv_t1),
            wrap_modules(block.res_unit1, block.res_unit2, block.res_unit3),
        ]
    return [*layers, wrap_modules(decoder.snake1, decoder.conv2)]
