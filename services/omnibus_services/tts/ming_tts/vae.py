"""The VAE: Qwen2 layers with a window, over stretches of 20 ms, and an inverse STFT."""

from typing import Any

import torch
from torch import Tensor
from transformers import Qwen2Config

from omnibus.errors import SetupError
from omnibus_services.engine.centred import Centred
from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.codec.sliding_window import SlidingWindowTransformer
from omnibus_services.engine.convolutions import Layer, chain, stateless
from omnibus_services.engine.layers.backbone import convert_config
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import Transformer

_ENCODER_LAYERS = 4
_LOUDEST = 100  # of a bin of the spectrum


class Decoder:
    def __init__(self, sizes: dict[str, Any], weights: Weights, slots: int) -> None:
        own = sizes["dec_kwargs"]
        self.conv_state = ConvState(weights.placement, slots)
        self.sample_rate: int = sizes["sample_rate"]
        self.frame_width: int = own["latent_dim"]
        self._centred = centred = Centred(self.conv_state)
        layers = [
            stateless(weights.linear("decoder.fc1")),
            centred.interpolation(sizes["patch_size"], own["backbone"]["hidden_size"]),
            _stack(self.conv_state, own["backbone"], weights, "decoder.decoder", centred.delay),
            stateless(weights.linear("decoder.head.out")),
            stateless(_waves),
            centred.overlap_add(torch.hann_window(4 * own["output_dim"]), own["output_dim"]),
        ]
        weights.skip("decoder.head.istft.")
        last, self.lag = centred.align_to_frames(1)
        self._layers, self.frame_samples = chain(*layers, last), centred.rate

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        return self._layers(self._centred.begin(slots, starts, frames), slots)[..., 0].clamp(-1, 1)


def encoder(conv_state: ConvState, sizes: dict[str, Any], weights: Weights) -> Layer:
    """From samples to each latent's mean and scale. A token after a latent's stretches sums them up."""
    own, stretches = sizes["enc_kwargs"], sizes["patch_size"]
    first, second, last = (weights.linear(f"encoder.fc{n}") for n in (1, 2, 3))
    token = weights.put("encoder.cls_embed")
    # The makers' two stacks share one configuration, so the first runs only as many layers as the second has.
    shallow = own["backbone"] | {"num_hidden_layers": _ENCODER_LAYERS, "layer_types": None}
    weights.skip("encoder.norm.", "encoder.encoder.layers.")

    def with_tokens(signal: Tensor) -> Tensor:
        groups = signal.view(-1, stretches, signal.shape[-1])
        return torch.cat([groups, token.expand(len(groups), 1, -1)], 1).flatten(0, 1)[None]

    return chain(
        stateless(lambda sound: second(first(sound.view(1, -1, own["input_dim"])))),
        _stack(conv_state, shallow, weights, "encoder.encoder"),
        stateless(with_tokens),
        _stack(conv_state, shallow, weights, "encoder.aggregator"),
        stateless(lambda signal: last(signal[:, stretches :: stretches + 1].contiguous())),
    )


def _stack(conv_state: ConvState, sizes: dict[str, Any], weights: Weights, name: str, late: int = 0) -> Layer:
    layout = convert_config(Qwen2Config(**sizes))
    if not all(map(layout.windows.get, range(layout.num_layers))):
        raise SetupError("A VAE with layers that have no sliding window is not served: it cannot stream.")
    weights.skip(f"{name}.embed_tokens.")
    return SlidingWindowTransformer(conv_state, Transformer(layout, weights, name), delay=late)


def _waves(spectra: Tensor) -> Tensor:
    magnitudes, phases = spectra.chunk(2, -1)
    waves: Tensor = torch.fft.irfft(torch.polar(magnitudes.exp().clamp(max=_LOUDEST), phases))
    return waves
