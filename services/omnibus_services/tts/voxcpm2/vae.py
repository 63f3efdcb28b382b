"""Implements the causal VAE, which encodes 16 kHz audio and decodes 48 kHz audio."""

import math
from typing import Any

import torch
from torch import Tensor

from omnibus.errors import SetupError
from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.engine.convolutions import (
    Layer,
    chain,
    convolution,
    depthwise,
    load_snake,
    residual,
    upsampling,
)
from omnibus_services.engine.loading.weights import Weights

_DILATIONS = (1, 3, 9)
_CONTEXT_PATCHES = 3  # The reference implementation decodes this many patches of context.
_SUPPORTED = {"depthwise": True, "use_noise_block": False, "cond_type": "scale_bias", "cond_out_layer": False}
_DEFAULTS = _SUPPORTED | {
    "encoder_rates": [2, 5, 8, 8],
    "decoder_rates": [8, 6, 5, 2, 2, 2],
    "sample_rate": 16_000,
    "out_sample_rate": 48_000,
}


class _CodecBase:
    def __init__(self, config: dict[str, Any], weights: Weights, slots: int) -> None:
        self._config: dict[str, Any] = _DEFAULTS | config
        for key, supported in _SUPPORTED.items():
            if self._config[key] != supported:
                raise SetupError(
                    f"The VAE's {key} is served only as {supported!r}, as in the published VoxCPM2."
                )
        self._weights = weights
        self.conv_state = ConvState(weights.placement, slots)

    def _residual_units(self, name: str, first: int) -> Layer:
        return chain(
            *(
                residual(
                    load_snake(self._weights, f"{name}.{n}.block.0"),
                    depthwise(self.conv_state, *self._conv_weights(f"{name}.{n}.block.1"), dilation),
                    load_snake(self._weights, f"{name}.{n}.block.2"),
                    self._convolution(f"{name}.{n}.block.3"),
                )
                for n, dilation in enumerate(_DILATIONS, first)
            )
        )

    def _convolution(self, name: str, stride: int = 1) -> Layer:
        return convolution(self.conv_state, *self._conv_weights(name), stride=stride)

    def _conv_weights(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights.take_weight_norm(name), self._weights.take(f"{name}.bias").float()


class VoxCPM2VAEEncoder(_CodecBase):
    """Encodes one recording at a time, in chunks."""

    def __init__(self, config: dict[str, Any], weights: Weights, latents: int) -> None:
        super().__init__(config, weights, slots=0)
        rates = self._config["encoder_rates"]
        self.sample_rate: int = self._config["sample_rate"]
        self.patch_samples: int = latents * math.prod(rates)
        self._latents = latents
        self._layers = chain(
            self._convolution("encoder.block.0"),
            *(self._block(f"encoder.block.{n}.block", rate) for n, rate in enumerate(rates, 1)),
            self._convolution("encoder.fc_mu"),
        )

    def begin(self) -> None:
        self.conv_state.restore(0)

    def patches(self, samples: Tensor) -> Tensor:
        audio = self.conv_state.placement.put(samples)[None, :, None]
        latents = self._layers(audio, torch.zeros(1, dtype=torch.long, device=audio.device))
        return torch.unflatten(latents[0], 0, (-1, self._latents))

    def _block(self, name: str, rate: int) -> Layer:
        return chain(
            self._residual_units(name, 0),
            load_snake(self._weights, f"{name}.3"),
            self._convolution(f"{name}.4", rate),
        )


class VoxCPM2VAEDecoder(_CodecBase):
    lag = 0

    def __init__(
        self, config: dict[str, Any], weights: Weights, slots: int, patch_shape: tuple[int, int]
    ) -> None:
        super().__init__(config, weights, slots)
        rates = self._config["decoder_rates"]
        self.sample_rate: int = self._config["out_sample_rate"]
        self.frame_samples: int = patch_shape[0] * math.prod(rates)
        self.frame_width = math.prod(patch_shape)
        self._latent_dim = patch_shape[1]
        self._rate_bin = int((weights.take("decoder.sr_bin_boundaries") < self.sample_rate).sum())
        self._layers = chain(
            depthwise(self.conv_state, *self._conv_weights("decoder.model.0")),
            self._convolution("decoder.model.1"),
            *(self._block(n, rate) for n, rate in enumerate(rates, 2)),
            load_snake(self._weights, f"decoder.model.{len(rates) + 2}"),
            self._convolution(f"decoder.model.{len(rates) + 3}"),
        )

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        return self._layers(frames.reshape(len(frames), -1, self._latent_dim), slots)[..., 0].tanh()

    @torch.inference_mode()
    def codec_state(self, patches: Tensor) -> CodecState:
        """Return the state after decoding `patches`."""
        conv_state = self.conv_state
        slots = torch.tensor([conv_state.padding_slot], device=conv_state.placement.device)
        conv_state.restore(conv_state.padding_slot)
        self.decode(slots, slots, conv_state.placement.put(patches[None, -_CONTEXT_PATCHES:]))
        return conv_state.save(conv_state.padding_slot, len(patches))

    def _block(self, index: int, rate: int) -> Layer:
        name, rate_conditioning = f"decoder.model.{index}.block", f"decoder.sr_cond_model.{index}"
        gain, offset = (
            self._weights.put(f"{rate_conditioning}.{n}_embed.weight")[self._rate_bin]
            for n in ("scale", "bias")
        )
        return chain(
            lambda signal, slots: torch.addcmul(offset, signal, gain),
            load_snake(self._weights, f"{name}.0"),
            upsampling(self.conv_state, *self._conv_weights(f"{name}.1"), rate),
            self._residual_units(name, 2),
        )
