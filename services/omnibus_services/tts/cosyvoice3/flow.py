"""Implements a flow-matching DiT with block-causal attention, which turns each speech token into two mel
frames.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv1d, leaky_relu, normalize, pad

from omnibus_services.engine.diffusion.dit import F5, F5_KEYS, DiT
from omnibus_services.engine.diffusion.flow_matching import cosine_times, euler_step
from omnibus_services.engine.diffusion.guidance import append_unconditional
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.device import make_generator
from omnibus_services.engine.loading.weights import Weights

BLOCK_TOKENS, LOOKAHEAD_TOKENS = 25, 3
NUM_MELS, STEPS = 80, 10
_NAME = "decoder.estimator"
_KEY_RENAMES = F5_KEYS | {
    rf"\.input_embed\.conv_pos_embed\.conv{n + 1}\.0\.": f".position_convs.{n}." for n in (0, 1)
}
_GUIDANCE_SCALE = 1.7
_MAX_MEL_FRAMES = 15_000


class CosyVoiceFlow:
    def __init__(self, weights: Weights) -> None:
        weights.rename(_KEY_RENAMES)
        self._placement = placement = weights.placement
        self._embed_tokens = Embedding(weights.take("input_embedding.weight"), placement)
        self._speaker_proj = weights.linear("spk_embed_affine_layer")
        self._lookahead_conv, self._causal_conv = (
            _convolution(weights, f"pre_lookahead_layer.conv{n}") for n in (1, 2)
        )
        # The reference implementation uses the same noise for every request.
        self._noise = torch.randn(NUM_MELS, _MAX_MEL_FRAMES, generator=make_generator(0)).T
        times = cosine_times(STEPS)
        self._step_sizes = times.diff().to(placement.device)
        time_mlp = f"{_NAME}.time_embed.time_mlp"
        embedded = embed_times(weights, f"{time_mlp}.0", f"{time_mlp}.2", times[:-1])
        self._in_proj = weights.linear(f"{_NAME}.input_embed.proj")
        self._dit = DiT(replace(F5, block_frames=2 * BLOCK_TOKENS), weights, _NAME, embedded)
        self._out_proj = weights.linear(f"{_NAME}.proj_out")
        weights.skip(f"{_NAME}.rotary_embed.")

    def noise(self, positions: Tensor) -> Tensor:
        """Return the mel frames from which the solver starts, on the host."""
        return self._noise[positions % _MAX_MEL_FRAMES]

    def step(
        self,
        mels: Tensor,
        steps: Tensor,
        tokens: Tensor,
        known_mels: Tensor,
        speakers: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        """Take one Euler step on `mels`, [rows, time, NUM_MELS]. Each row is at its own step.

        `known_mels` is padded with zeros, and `lengths` counts mel frames. `tokens` has `LOOKAHEAD_TOKENS`
        more tokens than those frames need, and is padded with -1.
        """
        put, length = self._placement.put, mels.shape[1]
        embedded = (self._embed_tokens(tokens.clamp(min=0)) * (tokens >= 0)[..., None]).mT
        semantic = embedded[..., :-LOOKAHEAD_TOKENS] + self._causal_conv(
            pad(leaky_relu(self._lookahead_conv(embedded)), (2, 0))
        )
        speaker = self._speaker_proj(put(normalize(speakers)))[:, None].expand(-1, length, -1)
        conditions = append_unconditional(
            torch.cat([put(known_mels), semantic.mT.repeat_interleave(2, 1), speaker], 2)
        )
        hidden = self._in_proj(torch.cat([put(mels).repeat(2, 1, 1), conditions], 2))
        velocities = self._out_proj(self._dit(hidden, steps.repeat(2), lengths.repeat(2)))
        return euler_step(mels, velocities, self._step_sizes[steps, None, None], _GUIDANCE_SCALE)


def _convolution(weights: Weights, name: str) -> Callable[[Tensor], Tensor]:
    weight, bias = map(weights.placement.put, weights.pair(name))
    return partial(conv1d, weight=weight, bias=bias)
