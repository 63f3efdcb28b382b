"""Implements Step-Audio 2's flow: an encoder that makes two frames of each token, and a DiT.

Both attend to the whole segment.
"""

import torch
from torch import Tensor
from torch.nn.functional import conv1d, leaky_relu, normalize, pad

from omnibus_services.engine.diffusion.dit import DiT, DiTConfig
from omnibus_services.engine.diffusion.flow_matching import cosine_times, euler_step
from omnibus_services.engine.diffusion.guidance import append_unconditional
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.layers.conformer import Conformer
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.layers.norm import load_layer_norm
from omnibus_services.engine.layers.padding import valid_frames
from omnibus_services.engine.loading.weights import Weights

STEPS, MELS_PER_TOKEN = 10, 2
_GUIDANCE_SCALE = 1.7
_ENCODER_EPS = 1e-12
_DIT = "decoder.estimator"
_KEY_RENAMES = {
    r"\.blocks\.": ".layers.",
    r"(\.final_layer)?\.adaLN_modulation\.1\.": ".modulation.",
    r"\.attn\.to_([qkv])\.": r".\1_proj.",
    r"\.attn\.([qk]_norm)\.": r".\1.",
    r"\.attn\.proj\.": ".o_proj.",
    r"\.mlp\.fc1\.": ".up_proj.",
    r"\.mlp\.fc2\.": ".down_proj.",
    r"\.conv\.block\.1\.": ".conv1.",
    r"\.conv\.block\.3\.": ".conv_norm.",
    r"\.conv\.block\.6\.": ".conv2.",
}


class StepAudioEncoder:
    def __init__(self, weights: Weights) -> None:
        self._put, table = weights.placement.put, weights.take("input_embedding.weight")
        self.num_codes, self._embed = len(table), Embedding(table, weights.placement)
        self._token_input, self._frame_input = (
            _input_layer(weights, f"encoder.{name}") for name in ("embed", "up_embed")
        )
        self._token_layers, self._frame_layers = (
            Conformer(weights, f"encoder.{name}", _ENCODER_EPS) for name in ("encoders", "up_encoders")
        )
        self._lookahead_conv = _convolution(weights, "encoder.pre_lookahead_layer.conv1", looks_ahead=True)
        self._causal_conv = _convolution(weights, "encoder.pre_lookahead_layer.conv2")
        self._upsample_conv = _convolution(weights, "encoder.up_layer.conv")
        self._norm, self._proj = (
            load_layer_norm(weights, "encoder.after_norm"),
            weights.linear("encoder_proj"),
        )
        self._speaker_proj = weights.linear("spk_embed_affine_layer")

    def __call__(self, tokens: Tensor, speaker: Tensor, lengths: Tensor) -> Tensor:
        """Return each mel frame's encoded token, joined with the speaker. `lengths` counts mel frames."""
        hidden, token_lengths = self._token_input(self._embed(tokens)), lengths // MELS_PER_TOKEN
        hidden = hidden * valid_frames(hidden, token_lengths)
        hidden = hidden + self._causal_conv(leaky_relu(self._lookahead_conv(hidden)))
        hidden = self._token_layers(hidden, token_lengths).repeat_interleave(MELS_PER_TOKEN, 1)
        hidden = self._frame_layers(self._frame_input(self._upsample_conv(hidden)), lengths)
        encoded = self._proj(self._norm(hidden))
        voice = self._speaker_proj(self._put(normalize(speaker)))
        return torch.cat([encoded, voice[:, None].expand_as(encoded)], 2)


class StepAudioFlow:
    def __init__(self, weights: Weights) -> None:
        weights.rename(_KEY_RENAMES)
        self._put, times = weights.placement.put, cosine_times(STEPS)
        self._step_sizes = times.diff().to(weights.placement.device)
        mlp = f"{_DIT}.t_embedder.mlp"
        embedded = embed_times(weights, f"{mlp}.0", f"{mlp}.2", times[:-1], cos_first=True, frequency_shift=0)
        head_dim = len(weights.take(f"{_DIT}.layers.0.q_norm.weight"))
        self._in_proj = weights.linear(f"{_DIT}.in_proj")
        self._dit = DiT(DiTConfig(head_dim), weights, _DIT, embedded)
        self._out_proj = weights.linear(f"{_DIT}.final_layer.linear")

    def __call__(self, mels: Tensor, conditions: Tensor, step: Tensor, lengths: Tensor) -> Tensor:
        """Take one Euler step on `mels`, [rows, time, bands]. Each row is at its own step."""
        inputs = torch.cat([mels.repeat(2, 1, 1), append_unconditional(conditions)], 2)
        hidden = self._dit(self._in_proj(self._put(inputs)), step.repeat(2), lengths.repeat(2))
        return euler_step(mels, self._out_proj(hidden), self._step_sizes[step, None, None], _GUIDANCE_SCALE)


def _input_layer(weights: Weights, name: str) -> Linear:
    project, norm = weights.linear(f"{name}.out.0"), load_layer_norm(weights, f"{name}.out.1")
    return lambda hidden: norm(project(hidden)) * hidden.shape[2] ** 0.5


def _convolution(weights: Weights, name: str, looks_ahead: bool = False) -> Linear:
    weight, bias = map(weights.placement.put, weights.pair(name))
    padding = (0, weight.shape[2] - 1) if looks_ahead else (weight.shape[2] - 1, 0)
    return lambda hidden: conv1d(pad(hidden.mT, padding), weight, bias).mT
