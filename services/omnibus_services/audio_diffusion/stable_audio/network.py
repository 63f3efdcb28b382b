"""diffusers' transformer and VAE, run so that no work is done twice."""

from typing import Any

import torch
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils import remove_weight_norm

from omnibus_services.engine.codec.chunked_decode import ChunkLayer, wrap_modules


class Transformer:
    """`StableAudioDiTModel`, cut into what a request needs once and what it needs at each step."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._head_size = model.config.attention_head_dim
        positions = 1 + model.config.sample_size
        angles = get_1d_rotary_pos_embed(
            self._head_size // 2, positions, use_real=True, repeat_interleave_real=False
        )
        self._rotary = tuple(table.to(model.device) for table in angles)

    def condition(self, context: Tensor, timing: Tensor) -> tuple[Tensor, Tensor]:
        """The token that leads the sequence, and every block's keys and values of `context`."""
        context = self._model.cross_attention_proj(context)
        memory = [
            torch.stack([self._heads(block.attn2.to_k(context)), self._heads(block.attn2.to_v(context))], 1)
            for block in self._model.transformer_blocks
        ]
        return self._model.global_proj(timing), torch.stack(memory, 1)

    def step(self, latents: Tensor, timesteps: Tensor, lead: Tensor, memory: Tensor) -> Tensor:
        model = self._model
        lead = lead + model.timestep_proj(model.time_proj(timesteps.to(latents.dtype)))[:, None]
        hidden = model.proj_in((model.preprocess_conv(latents) + latents).transpose(1, 2))
        hidden = torch.cat([lead, hidden], 1)
        for block, remembered in zip(model.transformer_blocks, memory.unbind(1), strict=True):
            hidden += block.attn1(block.norm1(hidden), rotary_emb=self._rotary)
            queries = self._heads(block.attn2.to_q(block.norm2(hidden)))
            keys, values = remembered.unbind(1)
            attended = scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
            hidden += block.attn2.to_out[0](attended.transpose(1, 2).flatten(2))
            hidden += block.ff(block.norm3(hidden))
        hidden = model.proj_out(hidden[:, 1:]).transpose(1, 2)
        prediction: Tensor = model.postprocess_conv(hidden) + hidden
        return prediction

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.view(*projected.shape[:2], -1, self._head_size).transpose(1, 2)


def decoder_layers(decoder: Any) -> list[ChunkLayer]:
    """An `OobleckDecoder` as layers, with its weights normalised now instead of at every call."""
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
