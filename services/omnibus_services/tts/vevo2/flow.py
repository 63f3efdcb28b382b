"""Implements Vevo2's flow, a non-causal Llama that turns content-style codes into mels."""

import torch
from torch import Tensor
from torch.nn.functional import conv_transpose1d, gelu, pad, silu

from omnibus_services.engine.diffusion.dit import DiTConfig, RMSNormDiT
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.layers.padding import valid_frames
from omnibus_services.engine.loading.weights import Weights

STEPS = 32
MELS_PER_CODE = 4
_KEYS = {
    r"\.(self_attn|mlp)\.": ".",
    r"\.input_layernorm\.": ".attention_norm.",
    r"\.post_attention_layernorm\.": ".mlp_norm.",
    r"\.to_weight\.": ".modulation.",
}


class Flow:
    def __init__(self, weights: Weights, head_dim: int) -> None:
        weights.rename(_KEYS)
        self._put = weights.placement.put
        self._embed = Embedding(weights.take("cond_emb.weight"), weights.placement)
        self.num_codes = len(self._embed.rows)
        self._upsampling = [tuple(map(self._put, weights.pair(f"resampling_layers.{n}"))) for n in (0, 2)]
        self._condition_proj, self._in_proj, self._out_proj = (
            _mlp(weights, f"diff_estimator.{part}_mlp") for part in ("cond", "mel", "mel_out")
        )
        first, second = (f"diff_estimator.diff_step_mlp.{n}" for n in (0, 2))
        times = embed_times(weights, first, second, (torch.arange(STEPS) + 0.5) / STEPS, scale=1)
        config = DiTConfig(head_dim, rope_theta=10_000, interleaved=False)
        self._dit = RMSNormDiT(config, weights, "diff_estimator", times)
        weights.skip("repa_mlp_layer.", "ctc_mlp_layer.")  # These served only losses in training.
        weights.check_all_taken()

    def condition(self, codes: Tensor, lengths: Tensor) -> Tensor:
        """Return the unconditional pass's condition, followed by each mel frame's. `lengths` count both."""
        hidden, lengths = self._embed(codes), lengths // MELS_PER_CODE
        for weight, bias in self._upsampling:
            signal = (hidden * valid_frames(hidden, lengths)).mT
            hidden, lengths = (
                gelu(conv_transpose1d(signal, weight, bias, stride=2, padding=1)).mT,
                2 * lengths,
            )
        return self._condition_proj(pad(hidden, (0, 0, 1, 0)))

    def velocity(self, mels: Tensor, condition: Tensor, step: Tensor, lengths: Tensor) -> Tensor:
        return self._out_proj(self._dit(self._in_proj(self._put(mels)) + condition, step, lengths)).float()


def _mlp(weights: Weights, name: str) -> Linear:
    first, second = (weights.linear(f"{name}.{n}") for n in (0, 2))
    return lambda hidden: second(silu(first(hidden)))
