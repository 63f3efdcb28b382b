"""Implements the VAE: sliding-window Qwen2 layers over 20 ms hops of audio, and an inverse STFT."""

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
from omnibus_services.engine.layers.vocos import inverse_fft
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import Transformer

_ENCODER_LAYERS = 4


class MingVAEDecoder:
    def __init__(self, sizes: dict[str, Any], weights: Weights, slots: int) -> None:
        config = sizes["dec_kwargs"]
        self.conv_state = ConvState(weights.placement, slots)
        self.sample_rate: int = sizes["sample_rate"]
        self.frame_width: int = config["latent_dim"]
        self._centred = centred = Centred(self.conv_state)
        layers = [
            stateless(weights.linear("decoder.fc1")),
            centred.interpolation(sizes["patch_size"], config["backbone"]["hidden_size"]),
            _transformer(self.conv_state, config["backbone"], weights, "decoder.decoder", centred.delay),
            stateless(weights.linear("decoder.head.out")),
            stateless(inverse_fft),
            centred.overlap_add(torch.hann_window(4 * config["output_dim"]), config["output_dim"]),
        ]
        weights.skip("decoder.head.istft.")
        align, self.lag = centred.align_to_frames(1)
        self._layers, self.frame_samples = chain(*layers, align), centred.rate

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        return self._layers(self._centred.begin(slots, starts, frames), slots)[..., 0].clamp(-1, 1)


def build_encoder(conv_state: ConvState, sizes: dict[str, Any], weights: Weights) -> Layer:
    """Map samples to each latent's mean and scale. A CLS token after a latent's hops aggregates them."""
    config, hops = sizes["enc_kwargs"], sizes["patch_size"]
    fc1, fc2, fc3 = (weights.linear(f"encoder.fc{n}") for n in (1, 2, 3))
    cls_token = weights.put("encoder.cls_embed")
    # In the reference implementation both stacks share one config, so the first runs only as many layers as
    # the second has.
    shallow = config["backbone"] | {"num_hidden_layers": _ENCODER_LAYERS, "layer_types": None}
    weights.skip("encoder.norm.", "encoder.encoder.layers.")

    def append_cls_tokens(signal: Tensor) -> Tensor:
        groups = signal.view(-1, hops, signal.shape[-1])
        return torch.cat([groups, cls_token.expand(len(groups), 1, -1)], 1).flatten(0, 1)[None]

    return chain(
        stateless(lambda audio: fc2(fc1(audio.view(1, -1, config["input_dim"])))),
        _transformer(conv_state, shallow, weights, "encoder.encoder"),
        stateless(append_cls_tokens),
        _transformer(conv_state, shallow, weights, "encoder.aggregator"),
        stateless(lambda signal: fc3(signal[:, hops :: hops + 1].contiguous())),
    )


def _transformer(
    conv_state: ConvState, sizes: dict[str, Any], weights: Weights, name: str, delay: int = 0
) -> Layer:
    transformer_config = convert_config(Qwen2Config(**sizes))
    if not all(map(transformer_config.windows.get, range(transformer_config.num_layers))):
        raise SetupError("A VAE with layers that have no sliding window is not served: it cannot stream.")
    weights.skip(f"{name}.embed_tokens.")
    return SlidingWindowTransformer(conv_state, Transformer(transformer_config, weights, name), delay=delay)
