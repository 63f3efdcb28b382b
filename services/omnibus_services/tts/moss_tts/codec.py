"""Implements the codec: sliding-window transformers, between which neighbouring positions are merged or
split.
"""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from omnibus.encoders import Samples
from omnibus.errors import SetupError
from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.codec.sliding_window import SlidingWindowTransformer
from omnibus_services.engine.codec.streaming import encode_in_chunks
from omnibus_services.engine.convolutions import Layer, chain, convolution, stateless
from omnibus_services.engine.layers.codebooks import ResidualQuantizer
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.frame_engine import max_slots
from omnibus_services.tts.frame_options import FrameOptions
from omnibus_services.voices.voice import ReferenceEncoder

_KEY_RENAMES = {
    r"\.in_projs?(\.0)?\.weight$": ".qkv_proj.weight",
    r"\.out_projs?(\.0)?\.weight$": ".o_proj.weight",
    r"\.(linear1|ffn\.0)\.": ".mlp.up_proj.",
    r"\.(linear2|ffn\.2)\.": ".mlp.down_proj.",
    r"\.norm1\.": ".input_layernorm.",
    r"\.norm2\.": ".post_attention_layernorm.",
    r"\.layer_scale_1\.": ".self_attn_layer_scale.",
    r"\.layer_scale_2\.": ".mlp_layer_scale.",
}
_SUPPORTED = {"causal": True, "norm": "layer_norm", "positional_embedding": "rope", "gating": "none"}
_FRAMES_PER_CALL = 16
# The reference implementation moves reference audio towards this level, by at most this gain.
_TARGET_DB, _MAX_GAIN_DB = -20, 3


class _CodecBase:
    """In a stereo codec, the samples of the two channels are interleaved."""

    def __init__(self, config: dict[str, Any], weights: Weights, slots: int) -> None:
        self.conv_state = ConvState(weights.placement, slots)
        self.sample_rate: int = config["sampling_rate"]
        self.frame_samples: int = config["downsample_rate"]
        self._channels: int = config.get("number_channels", 1)
        self.config, self._weights = config, weights

    def _stages(self, half: str, rate: float) -> Layer:
        """Build the encoder or the decoder. `rate` is its input's positions per second."""
        layers = []
        for index, sizes in enumerate(self.config[f"{half}_kwargs"]):
            if patch := sizes.get("patch_size"):
                layers.append(_patchify(patch) if half == "encoder" else _unpatchify(patch))
                rate = rate / patch if half == "encoder" else rate * patch
            else:
                seconds = sizes.get("context_duration", self.config["causal_transformer_context_duration"])
                layers.append(self._transformer(f"{half}.{index}", sizes, round(rate * seconds)))
        return chain(*layers)

    def _transformer(self, name: str, sizes: dict[str, Any], window: int) -> Layer:
        for key in (key for key, supported in _SUPPORTED.items() if sizes.get(key, supported) != supported):
            raise SetupError(f"A codec whose {key} is {sizes[key]!r} is not served.")
        weights, layers, heads = self._weights, sizes["num_layers"], sizes["num_heads"]
        head_dim, windows = sizes["d_model"] // heads, dict.fromkeys(range(layers), window)
        frequencies = rotary_frequencies(sizes["max_period"], head_dim)
        transformer_config = TransformerConfig(
            layers,
            heads,
            heads,
            head_dim,
            1e-5,
            frequencies,
            windows=windows,
            interleaved=True,
            final_norm=False,
            activation="gelu",
        )
        in_proj, out_proj = (
            stateless(weights.linear(part)) if f"{part}.weight" in weights else chain()
            for part in (f"{name}.input_proj", f"{name}.output_proj")
        )
        return chain(
            in_proj,
            SlidingWindowTransformer(
                self.conv_state, Transformer(transformer_config, weights, f"{name}.transformer")
            ),
            out_proj,
        )

    def _projection(self, name: str) -> Layer:
        return convolution(
            self.conv_state, self._weights.take_weight_norm(name), self._weights.take(f"{name}.bias")
        )


class MossCodecDecoder(_CodecBase):
    lag = 0

    def __init__(
        self, config: dict[str, Any], weights: Weights, quantizer: ResidualQuantizer, slots: int
    ) -> None:
        super().__init__(config, weights, slots)
        self.quantizer = quantizer
        self.codebooks, self.frame_width = quantizer.codebooks, len(quantizer.codebooks.sizes)
        self._layers = chain(
            self._projection("quantizer.output_proj"),
            self._stages("decoder", self.sample_rate / self.frame_samples),
        )

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        return (
            self._layers(self.codebooks(frames), slots)
            .view(len(frames), -1, self._channels)
            .mean(2)
            .clamp(-1, 1)
        )


class MossReferenceEncoder(_CodecBase, ReferenceEncoder):
    def __init__(self, model: str, decoder: MossCodecDecoder, weights: Weights, adjusts_level: bool) -> None:
        super().__init__(decoder.config, weights, 0)
        self.model, self._adjusts_level = model, adjusts_level
        stages = self._stages("encoder", self.sample_rate * self._channels)
        self._layers = chain(stages, self._projection("quantizer.input_proj"), stateless(decoder.quantizer))

    def preprocess(self, samples: Samples) -> Samples:
        if not self._adjusts_level:
            return samples
        gain = np.clip(
            _TARGET_DB - 10 * np.log10(np.square(samples).mean() + 1e-9), -_MAX_GAIN_DB, _MAX_GAIN_DB
        )
        return samples * np.float32(10 ** (gain / 20))

    def encode(self, samples: Samples, mode: str) -> Generator[Call, Any, Any]:
        whole_frames = samples[: len(samples) - len(samples) % self.frame_samples]
        chunk_samples = _FRAMES_PER_CALL * self.frame_samples * self._channels
        return (
            yield from encode_in_chunks(
                self._layers, self.conv_state, whole_frames.repeat(self._channels), chunk_samples
            )
        )


def load_codec(
    folder: Path, num_codebooks: int, placement: Placement, options: FrameOptions
) -> tuple[MossCodecDecoder, Weights]:
    """Return the decoder, and the weights, of which those of the encoder are left."""
    config, weights = json.loads((folder / "config.json").read_bytes()), Weights(folder, placement.as_fp32)
    weights.rename(_KEY_RENAMES)
    quantizer = ResidualQuantizer(weights, [f"quantizer.quantizers.{n}" for n in range(num_codebooks)])
    weights.skip("quantizer.quantizers.")  # A model may use only the first few.
    return MossCodecDecoder(config, weights, quantizer, max_slots(placement, options)), weights


def _patchify(patch: int) -> Layer:
    return stateless(lambda signal: signal.unfold(1, patch, patch).flatten(2).contiguous())


def _unpatchify(patch: int) -> Layer:
    return stateless(lambda signal: signal.view(*signal.shape[:2], -1, patch).mT.flatten(1, 2).contiguous())
