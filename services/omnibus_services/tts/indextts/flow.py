"""Implements IndexTTS's flow: a length regulator, then a DiT and a WaveNet that turn features into mels."""

from collections.abc import Generator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, interpolate, layer_norm, mish, pad, silu

from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.diffusion.dit import DiTConfig, RMSNormDiT
from omnibus_services.engine.diffusion.flow_matching import euler_step
from omnibus_services.engine.diffusion.guidance import append_unconditional
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.layers.padding import valid_frames
from omnibus_services.engine.loading.device import make_generator
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call

NUM_MELS = 80
_STEPS, _GUIDANCE_SCALE = 25, 1.7
_KEY_RENAMES = {
    r"\.attention\.w(qkv|o)\.": r".\1_proj.",
    r"\.feed_forward\.w1\.": ".gate_proj.",
    r"\.feed_forward\.w2\.": ".down_proj.",
    r"\.feed_forward\.w3\.": ".up_proj.",
    r"\.ffn_norm\.": ".mlp_norm.",
    r"norm\.norm\.": "norm.",
    r"\.project_layer\.": ".modulation.",
    r"\.skip_in_linear\.": ".skip_proj.",
    r"\.conv\.conv\.": ".",
}


class LengthRegulator:
    """Stretches semantic features to the rate of the mels, and smooths them."""

    def __init__(self, weights: Weights) -> None:
        self._in_proj, self._out_proj = weights.linear("content_in_proj"), _product(weights, "model.12")
        # Each of four layers is a convolution, a norm and an activation.
        pairs = (weights.pair(f"model.{n}") + weights.pair(f"model.{n + 1}") for n in (0, 3, 6, 9))
        self._layers = [tuple(map(weights.placement.put, layer)) for layer in pairs]
        weights.check_all_taken("embedding.weight", "mask_token")
        self._passes = PaddedBatch(self._run, weights.placement, "Length regulator")

    def __call__(self, features: Tensor, length: int) -> Generator[Call, Any, Tensor]:
        sources = interpolate(torch.arange(len(features)).float()[None, None], length)[0, 0].long()
        return self._passes(length, features=features, sources=sources)

    def _run(self, features: Tensor, sources: Tensor, lengths: Tensor) -> Tensor:
        hidden = self._in_proj(features).take_along_dim(sources[..., None], 1)
        valid, size = valid_frames(hidden, lengths).mT, lengths[:, None, None] * hidden.shape[2]
        hidden = hidden.mT
        for weight, bias, gain, offset in self._layers:
            # This is a group norm over all channels and all of a row's own frames.
            hidden = conv1d(hidden * valid, weight, bias, padding=1) * valid
            hidden = (hidden - hidden.sum((1, 2), keepdim=True) / size) * valid
            hidden = hidden * (hidden.square().sum((1, 2), keepdim=True) / size + 1e-5).rsqrt()
            hidden = mish(hidden * gain[:, None] + offset[:, None])
        return self._out_proj(hidden.mT)


class IndexFlow:
    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        weights.rename(_KEY_RENAMES)
        self._placement, times = weights.placement, torch.linspace(0, 1, _STEPS + 1)[:-1]
        dit_times, wavenet_times = (
            embed_times(weights, f"{name}.mlp.0", f"{name}.mlp.2", times, cos_first=True, frequency_shift=0)
            for name in ("t_embedder", "t_embedder2")
        )
        self._content_proj, self._in_proj = map(weights.linear, ("cond_projection", "cond_x_merge_linear"))
        shape = DiTConfig(config["hidden_dim"] // config["num_heads"], norm_eps=1e-5, rope_theta=10_000)
        self._dit = RMSNormDiT(shape, weights, "transformer", dit_times)
        self._skip_proj, self._residual_proj = map(weights.linear, ("skip_linear", "res_projection"))
        self._wavenet_proj, self._wavenet = weights.linear("conv1"), _WaveNet(weights, wavenet_times)
        self._final_modulation = weights.linear("final_layer.adaLN_modulation.1")(silu(dit_times))
        self._final_proj, self._out_proj = (_product(weights, n) for n in ("final_layer.linear", "conv2"))
        weights.skip("x_embedder.", "cond_embedder.", "content_mask_embedder.")
        weights.check_all_taken("input_pos", ".freqs")
        self._steps = PaddedBatch(self._step, weights.placement, "Flow step")

    def __call__(
        self, content: Tensor, known: Tensor, speaker: Tensor, seed: int | None
    ) -> Generator[Call, Any, Tensor]:
        """Return the mels that follow `known`. `content` has a row for each frame of both."""
        length, start = len(content), len(known)
        mels = torch.randn(NUM_MELS, length, generator=make_generator(seed)).T[start:]
        # Only the DiT needs all of the reference. What follows it runs on this tail.
        tail = torch.arange(max(start - self._wavenet.context, 0), length)
        inputs = {"content": content, "known": pad(known, (0, 0, 0, len(mels))), "speakers": speaker}
        for step in torch.arange(_STEPS):
            state = pad(mels, (0, 0, start, 0))
            stepped = yield from self._steps(length, mels=state, steps=step, tails=tail, **inputs)
            mels = stepped[len(tail) - len(mels) : len(tail)]
        return mels

    def _step(
        self,
        mels: Tensor,
        steps: Tensor,
        tails: Tensor,
        content: Tensor,
        known: Tensor,
        speakers: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        """Take one Euler step, and return the mels at the positions in `tails`."""
        put, tail_mels = self._placement.put, mels.take_along_dim(tails[..., None], 1)
        speakers = speakers[:, None].expand(-1, mels.shape[1], -1)
        conditions = [append_unconditional(put(each)) for each in (known, content, speakers)]
        conditions[1] = self._content_proj(conditions[1])
        steps, lengths, tails = steps.repeat(2), lengths.repeat(2), tails.repeat(2, 1)
        hidden = self._in_proj(torch.cat([put(mels).repeat(2, 1, 1), *conditions], 2))
        hidden = self._dit(hidden, steps, lengths).take_along_dim(tails[..., None], 1)
        hidden = self._skip_proj(torch.cat([hidden, put(tail_mels).repeat(2, 1, 1)], 2))
        smoothed = self._wavenet(self._wavenet_proj(hidden), steps, lengths - tails[:, 0])
        hidden = layer_norm(smoothed + self._residual_proj(hidden), smoothed.shape[2:], eps=1e-6)
        shift, scale = self._final_modulation[steps, None].chunk(2, 2)
        velocities = self._out_proj(self._final_proj(torch.addcmul(shift, hidden, 1 + scale)))
        return euler_step(tail_mels, velocities, 1 / _STEPS, _GUIDANCE_SCALE)


class _WaveNet:
    """Its gated convolutions are centred and undilated, and reflect the signal at both ends."""

    def __init__(self, weights: Weights, times: Tensor) -> None:
        depth = weights.count("wavenet.in_layers")
        self._layers = [
            [_product(weights, f"wavenet.{part}_layers.{n}") for part in ("in", "res_skip")]
            for n in range(depth)
        ]
        self._biases = _product(weights, "wavenet.cond_layer")(times).chunk(depth, 1)
        self._reach = weights.take("wavenet.in_layers.0.weight_v").shape[2] // 2
        self.context = depth * self._reach

    def __call__(self, hidden: Tensor, steps: Tensor, lengths: Tensor) -> Tensor:
        (rows, time, width), device, last = hidden.shape, hidden.device, lengths[:, None, None] - 1
        positions = torch.arange(-self._reach, time + self._reach, device=device)
        windows = positions.unfold(0, 2 * self._reach + 1, 1)
        reflected = (last - (last - windows.abs()).abs()).clamp(min=0)
        sources = reflected + time * torch.arange(rows, device=device)[:, None, None]
        total = torch.zeros_like(hidden)
        for (convolve, project), biases in zip(self._layers, self._biases, strict=True):
            taps = hidden.flatten(0, 1).index_select(0, sources.flatten()).view(rows, time, -1)
            signal, gate = (convolve(taps) + biases[steps, None]).chunk(2, 2)
            # The last layer has only the second half, which is the skip connection.
            projected = project(signal.tanh() * gate.sigmoid())
            hidden, total = hidden + projected[..., :width], total + projected[..., -width:]
        return total


def _product(weights: Weights, name: str) -> Linear:
    """Load a convolution as a matrix product over its taps, which lie one after another in the input."""
    is_normed = f"{name}.weight_g" in weights
    weight = weights.take_weight_norm(name) if is_normed else weights.take(f"{name}.weight")
    by_tap = weight.view(*weight.shape[:2], -1).mT.flatten(1)
    return linear(by_tap, weights.take(f"{name}.bias"), weights.placement)
