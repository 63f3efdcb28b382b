"""Implements the flow that turns codes into a VAE's latents, in the voice of a prompt that it continues."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv_transpose1d, gelu

from omnibus.errors import SetupError
from omnibus_services.engine.diffusion.dit import DiT, DiTConfig
from omnibus_services.engine.diffusion.guidance import append_unconditional, apply_guidance
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.padding import valid_frames
from omnibus_services.engine.loading.weights import Weights

_KEY_RENAMES = {
    r"^blocks\.": "dit.layers.",
    r"\.attn\.": ".",
    r"\.ffn\.fc1\.": ".up_proj.",
    r"\.ffn\.fc2\.": ".down_proj.",
    r"\.modulation_layer\.1\.": ".modulation.",
    r"^output_layer\.adaLN_modulation\.1\.": "dit.modulation.",
    r"^conv_embed\.conv\.": "dit.position_convs.0.",
}


class CovoFlow:
    def __init__(self, sizes: dict[str, Any], inference: dict[str, Any], weights: Weights) -> None:
        stack, placement = sizes["transformer"], weights.placement
        if inference.get("rescale_logits") or not stack["rotary_bias"]:
            raise SetupError("The decoder's config must have rotary_bias, and no rescale_logits.")
        weights.rename(_KEY_RENAMES)
        self.latents_per_code: int = sizes["upsample_factor"]
        self.steps: int = inference["s_steps"] - 1  # The config counts the times at the steps' ends.
        self._guidance_scale = 1 + inference["cfg_alpha"]
        self._embed = Embedding(weights.take("token_embedding.weight"), placement)
        self.num_codes = len(self._embed.rows)
        self._code_proj = weights.linear("token_proj.0")
        self._upsampling = tuple(map(placement.put, weights.pair("token_proj.1")))
        self._times = embed_times(
            weights,
            "time_embedder.mlp.0",
            "time_embedder.mlp.2",
            torch.arange(2 * self.steps) / (2 * self.steps),
            scale=1,
            cos_first=True,
            frequency_shift=0,
        )
        self._condition_proj = weights.linear("cond_proj")
        self._in_proj = weights.linear("transformer_input_proj")
        self._out_proj = weights.linear("output_layer.linear")
        head_dim = stack["hidden_size"] // stack["num_heads"]
        config = DiTConfig(head_dim, rope_theta=50_000, interleaved=False, position_activation=gelu)
        self._dit = DiT(config, weights, "dit")
        weights.check_all_taken("rotary.inv_freq")

    def encode(self, codes: Tensor, lengths: Tensor) -> Tensor:
        """Return a vector for each latent. `lengths` counts latents too."""
        hidden, stride = self._code_proj(self._embed(codes)), self.latents_per_code
        hidden = hidden * valid_frames(hidden, lengths // stride)
        weight, bias = self._upsampling
        return conv_transpose1d(hidden.mT, weight, bias, stride, padding=stride // 2).mT

    def velocity(
        self, latents: Tensor, encoded: Tensor, known: Tensor, speaker: Tensor, time: Tensor, lengths: Tensor
    ) -> Tensor:
        """`time` counts half steps. The unconditional rows lose only the codes, and keep the voice."""
        inputs = torch.cat([append_unconditional(encoded), torch.cat([known, latents], 2).repeat(2, 1, 1)], 2)
        conditions = self._condition_proj(torch.cat([self._times[time], speaker], 1)).repeat(2, 1)
        hidden = self._dit(self._in_proj(inputs), conditions, lengths.repeat(2))
        conditional, unconditional = self._out_proj(hidden).chunk(2)
        return apply_guidance(conditional, unconditional, self._guidance_scale)
