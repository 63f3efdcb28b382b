"""Implements GLM-TTS's codec: a flow that gives two mel frames for each speech token, and a vocoder."""

from pathlib import Path

import torch
import yaml
from torch import Tensor
from torch.nn.functional import conv1d, gelu, normalize

from omnibus.errors import SetupError
from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.codec.segments import Decoding
from omnibus_services.engine.diffusion.dit import F5, F5_KEYS, DiT
from omnibus_services.engine.diffusion.flow_matching import cosine_times, euler_step
from omnibus_services.engine.diffusion.guidance import append_unconditional
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.hift import CentredHiFT
from omnibus_services.engine.layers.norm import load_layer_norm
from omnibus_services.engine.layers.padding import valid_frames
from omnibus_services.engine.loading.device import Placement, make_generator
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import rotary_frequencies
from omnibus_services.spec import explain_load_errors
from omnibus_services.tts.flow_reference import NUM_MELS, RATE, SAMPLES_PER_MEL, FlowReference
from omnibus_services.tts.glm_tts.files import FLOW_CONFIG

_STEPS, _GUIDANCE_SCALE = 10, 1.7
_LAST_POSITION = 4095  # Later mel frames share this one's sinusoids.
_KEY_RENAMES = {r"^model\.": ""} | F5_KEYS
_KEY_RENAMES |= {
    rf"\.emb_concator\.conv_pos_embed\.conv1d\.{2 * n}\.": f".position_convs.{n}." for n in (0, 1)
}
# The tensors do not show these settings.
_SETTINGS = {
    "input_frame_rate": "25",
    "mel_framerate": "50",
    "speech_token_cfg": "False",
    "t_scheduler": "cosine",
}


class GLMCodec:
    sample_rate, frame_samples = RATE, 2 * SAMPLES_PER_MEL

    def __init__(self, folder: Path, placement: Placement) -> None:
        _check_settings(folder / FLOW_CONFIG)
        weights = [Weights(folder / part / f"{part}.pt", placement.as_fp32) for part in ("flow", "hift")]
        self.flow, self._vocoder = _Flow(weights[0]), CentredHiFT(weights[1])
        for part in weights:
            part.check_all_taken()
        self._encode = PaddedBatch(self.flow.encode, placement, "Flow encoder")
        self._step = PaddedBatch(self.flow.step, placement, "Flow step")

    def decode(self, frames: Tensor, reference: FlowReference) -> Decoding:
        tokens = torch.cat([reference.tokens, frames[:, 0].long()]).repeat_interleave(2)
        length = len(tokens)
        known_mels = torch.cat([reference.mels, torch.zeros(2 * len(frames), NUM_MELS)])
        conditions = {
            "semantic": (yield from self._encode(length, tokens=tokens)),
            "known_mels": known_mels,
            "speakers": reference.speaker,
        }
        mels = torch.randn(length, NUM_MELS, generator=make_generator(reference.seed))
        for step in torch.arange(_STEPS):
            mels = yield from self._step(length, mels=mels, steps=step, **conditions)
        yield from self._vocoder(mels[len(reference.mels) :])


class _Flow:
    def __init__(self, weights: Weights) -> None:
        weights.rename(_KEY_RENAMES)
        encoder, time_mlp = "estimator.text_emb_layer", "estimator.time_embed.time_mlp"
        self._embed = Embedding(weights.take(f"{encoder}.text_embed.weight"), weights.placement)
        self._frequencies = weights.placement.put(rotary_frequencies(10_000, self._embed.rows.shape[1]))
        blocks = f"{encoder}.text_blocks"
        self._blocks = [_ConvNeXtV2Block(weights, f"{blocks}.{n}") for n in range(weights.count(blocks))]
        times = cosine_times(_STEPS)
        self._step_sizes = weights.placement.put(times.diff())
        self._times = embed_times(weights, f"{time_mlp}.0", f"{time_mlp}.2", times[:-1])
        self._in_proj = weights.linear("estimator.emb_concator.proj")
        self._dit = DiT(F5, weights, "estimator")
        self._out_proj = weights.linear("estimator.proj_out")
        weights.skip("estimator.rotary_embed.")

    def encode(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """`tokens` has one token for each mel frame. Every solver step shares the result."""
        positions = torch.arange(tokens.shape[1], device=tokens.device).clamp(max=_LAST_POSITION)
        angles = positions[:, None] * self._frequencies
        hidden = self._embed(tokens) + torch.cat([angles.cos(), angles.sin()], 1)
        valid = valid_frames(hidden, lengths)
        for block in self._blocks:
            hidden = block(hidden, valid)
        return hidden

    def step(
        self,
        mels: Tensor,
        steps: Tensor,
        semantic: Tensor,
        known_mels: Tensor,
        speakers: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        """Take one Euler step. The unconditional rows keep the tokens, and lose only the voice."""
        inputs = [mels.repeat(2, 1, 1), append_unconditional(known_mels), semantic.repeat(2, 1, 1)]
        conditions = torch.cat([self._times[steps.repeat(2)], append_unconditional(normalize(speakers))], 1)
        hidden = self._dit(self._in_proj(torch.cat(inputs, 2)), conditions, lengths.repeat(2))
        return euler_step(mels, self._out_proj(hidden), self._step_sizes[steps, None, None], _GUIDANCE_SCALE)


class _ConvNeXtV2Block:
    def __init__(self, weights: Weights, name: str) -> None:
        self._weight, self._bias = map(weights.placement.put, weights.pair(f"{name}.dwconv"))
        self._norm = load_layer_norm(weights, f"{name}.norm", 1e-6)
        self._gamma, self._beta = (weights.put(f"{name}.grn.{part}") for part in ("gamma", "beta"))
        self._up_proj, self._down_proj = (weights.linear(f"{name}.pwconv{n}") for n in (1, 2))

    def __call__(self, hidden: Tensor, valid: Tensor) -> Tensor:
        width = hidden.shape[2]
        mixed = conv1d((hidden * valid).mT, self._weight, self._bias, padding="same", groups=width).mT
        wide = gelu(self._up_proj(self._norm(mixed)))
        # Global response normalisation sums over time, so it must leave out the padding.
        norms = torch.linalg.vector_norm(wide * valid, dim=1, keepdim=True)
        gains = 1 + self._gamma * norms / (norms.mean(2, keepdim=True) + 1e-6)
        return hidden + self._down_proj(torch.addcmul(self._beta, wide, gains))


def _check_settings(path: Path) -> None:
    with explain_load_errors(path, "a flow's config"):
        # This loader makes only strings, and ignores the tag that names the makers' class.
        settings = {"t_scheduler": "cosine"} | yaml.load(path.read_text(), yaml.BaseLoader)["flow"]
    for key, served in _SETTINGS.items():
        if settings.get(key, "").lower() != served.lower():
            raise SetupError(f"{path} must have `{key}: {served}`. No other flow is served.")
