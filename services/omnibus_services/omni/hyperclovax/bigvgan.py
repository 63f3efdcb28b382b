"""The vocoder, as layers that each know how far they see, so that any window of it can be decoded."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv1d, conv_transpose1d, pad

from omnibus.errors import SetupError
from omnibus_services.engine.codec.chunked_decode import Layer
from omnibus_services.omni.hyperclovax.archives import Archive

_FILTER_REACH = 5  # of an activation, which filters to twice the rate and back with 12 taps


class BigVGAN:
    def __init__(self, archive: Archive) -> None:
        config, weights = archive.config, archive.weights
        if (config["resblock"], config["activation"]) != ("1", "snakebeta"):
            raise SetupError("The vocoder's resblock must be 1, and its activation snakebeta.")
        self._config, self._weights = config, weights
        self.unit_samples: int = math.prod(config["upsample_rates"])
        self.units = weights.put("unit_emb.weight") * config["unit_emb_dim"] ** -0.5
        self.layers = [self._convolution("conv_pre")]
        dilations = config["resblock_dilation_sizes"]
        for stage, rate in enumerate(config["upsample_rates"]):
            blocks = [
                self._block(f"resblocks.{stage * len(dilations) + n}", each)
                for n, each in enumerate(dilations)
            ]
            self.layers += [self._upsampling(f"ups.{stage}.0", rate), _mean(blocks)]
        limit = torch.tanh if config["use_tanh_at_final"] else partial(torch.clamp, min=-1, max=1)
        self.layers.append(
            _chain(self._activation("activation_post"), self._convolution("conv_post"), Layer(limit, 0, 0))
        )

    def inputs(self, units: Tensor, speakers: Tensor) -> Tensor:
        """[rows, time] and [rows, width], as the first layer takes them."""
        return torch.cat([self.units[units], speakers[:, None].expand(-1, units.shape[1], -1)], -1).transpose(
            1, 2
        )

    def _block(self, name: str, dilations: list[int]) -> Layer:
        pairs = (
            _chain(
                self._activation(f"{name}.activations.{2 * n}"),
                self._convolution(f"{name}.convs1.{n}", dilation),
                self._activation(f"{name}.activations.{2 * n + 1}"),
                self._convolution(f"{name}.convs2.{n}"),
            )
            for n, dilation in enumerate(dilations)
        )
        return _chain(*map(_residual, pairs))

    def _convolution(self, name: str, dilation: int = 1) -> Layer:
        weight, bias = self._normed(f"{name}.conv")
        span = (weight.shape[-1] - 1) * dilation
        if self._config["causal"]:
            return Layer(
                lambda signal: conv1d(pad(signal, (span, 0)), weight, bias, dilation=dilation), span, 0
            )
        return Layer(
            partial(conv1d, weight=weight, bias=bias, padding=span // 2, dilation=dilation),
            span // 2,
            span // 2,
        )

    def _upsampling(self, name: str, rate: int) -> Layer:
        weight, bias = self._normed(f"{name}.deconv")
        taps, run = weight.shape[-1], partial(conv_transpose1d, weight=weight, bias=bias, stride=rate)
        if self._config["causal"]:
            behind = math.ceil(taps / rate) - 1
            return Layer(
                lambda signal: run(pad(signal, (behind, 0), "replicate"))[..., rate:-rate], behind, 0, rate
            )
        trim = math.ceil((taps - rate) / 2)
        centred = partial(run, padding=trim, output_padding=(taps - rate) % 2)
        return Layer(centred, (taps - 1 - trim) // rate + 1, math.ceil(trim / rate), rate)

    def _activation(self, name: str) -> Layer:
        weights = self._weights
        alpha, beta = (weights.put(f"{name}.act.{part}")[:, None] for part in ("alpha", "beta"))
        alpha, beta = (alpha.exp(), beta.exp()) if self._config["snake_logscale"] else (alpha, beta)
        gain, channels = 1 / (beta + 1e-9), len(alpha)
        up, down = (
            weights.put(f"{name}.{part}.filter").expand(channels, -1, -1).contiguous()
            for part in ("upsample", "downsample.lowpass")
        )

        def run(signal: Tensor) -> Tensor:
            fine = (
                2
                * conv_transpose1d(pad(signal, (5, 5), "replicate"), up, stride=2, groups=channels)[
                    ..., 15:-15
                ]
            )
            fine = torch.addcmul(fine, (fine * alpha).sin_().square_(), gain)
            return conv1d(pad(fine, (5, 6), "replicate"), down, stride=2, groups=channels)

        return Layer(run, _FILTER_REACH, _FILTER_REACH)

    def _normed(self, name: str) -> tuple[Tensor, Tensor | None]:
        weights = self._weights
        bias = weights.put(f"{name}.bias") if f"{name}.bias" in weights else None
        return weights.placement.put(weights.normed(name)), bias


def _chain(*layers: Layer) -> Layer:
    def run(signal: Tensor) -> Tensor:
        for layer in layers:
            signal = layer.run(signal)
        return signal

    return _reaching(run, layers, sum)


def _residual(branch: Layer) -> Layer:
    return Layer(lambda signal: branch.run(signal).add_(signal), branch.behind, branch.ahead)


def _mean(branches: list[Layer]) -> Layer:
    return _reaching(
        lambda signal: torch.stack([each.run(signal) for each in branches]).mean(0), tuple(branches), max
    )


def _reaching(
    run: Callable[[Tensor], Tensor], parts: tuple[Layer, ...], joined: Callable[[list[int]], int]
) -> Layer:
    return Layer(run, joined([part.behind for part in parts]), joined([part.ahead for part in parts]))
