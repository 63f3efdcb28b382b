"""Implements the CAM++ speaker encoder in torch, for checkpoints in 3D-Speaker's layout.

A 2D ResNet feeds three dense blocks of time-delay layers, each gated by the mean of its context. Widths and
depths are read from the tensors.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool1d, batch_norm, conv1d, conv2d

from omnibus.encoders import Samples
from omnibus_services.engine.layers.campplus import filter_banks
from omnibus_services.engine.loading.weights import Weights

_Layer = Callable[[Tensor], Tensor]
_DILATIONS = (1, 2, 2)
_SEGMENT = 100  # A gate sees the mean of the whole clip, plus that of its segment of this many frames.


class TorchCamPlusPlus:
    def __init__(self, weights: Weights) -> None:
        """Takes all of `weights`, whose placement should be float32."""
        self._weights = weights
        self._resnet = [self._normed_conv2d("head.conv1", "head.bn1", 1), torch.relu]
        for stage in ("head.layer1", "head.layer2"):
            self._resnet += [self._residual_block(f"{stage}.{n}") for n in range(weights.count(stage))]
        self._resnet += [self._normed_conv2d("head.conv2", "head.bn2", 2), torch.relu]
        self._tdnn = [
            self._conv1d("xvector.tdnn.linear", stride=2),
            self._activation("xvector.tdnn.nonlinear"),
        ]
        for n, dilation in enumerate(_DILATIONS, 1):
            block, transit = f"xvector.block{n}", f"xvector.transit{n}"
            self._tdnn += [
                self._dense_layer(f"{block}.tdnnd{k + 1}", dilation) for k in range(weights.count(block))
            ]
            self._tdnn += [self._activation(f"{transit}.nonlinear"), self._conv1d(f"{transit}.linear")]
        self._tdnn.append(self._activation("xvector.out_nonlinear"))
        self._out = self._conv1d("xvector.dense.linear")
        self._out_norm = self._norm("xvector.dense.nonlinear.batchnorm", affine=False)
        weights.check_all_taken("num_batches_tracked")
        self._placement = weights.placement

    @torch.inference_mode()
    def __call__(self, samples: Samples) -> NDArray[np.float32]:
        """Return the speaker embedding of 16 kHz samples."""
        hidden = self._placement.put(torch.from_numpy(filter_banks(samples))).T[None, None]
        for layer in self._resnet:
            hidden = layer(hidden)
        hidden = hidden.flatten(1, 2)
        for layer in self._tdnn:
            hidden = layer(hidden)
        statistics = torch.cat([hidden.mean(2, keepdim=True), hidden.std(2, keepdim=True)], 1)
        return self._out_norm(self._out(statistics)).flatten().cpu().numpy()

    def _residual_block(self, name: str) -> _Layer:
        """A block with a shortcut convolution halves the bands."""
        halves = f"{name}.shortcut.0.weight" in self._weights
        first = self._normed_conv2d(f"{name}.conv1", f"{name}.bn1", 2 if halves else 1)
        second = self._normed_conv2d(f"{name}.conv2", f"{name}.bn2", 1)
        shortcut = (
            self._normed_conv2d(f"{name}.shortcut.0", f"{name}.shortcut.1", 2) if halves else torch.clone
        )
        return lambda hidden: (second(first(hidden).relu()) + shortcut(hidden)).relu()

    def _dense_layer(self, name: str, dilation: int) -> _Layer:
        before, after = (self._activation(f"{name}.nonlinear{n}") for n in (1, 2))
        bottleneck = self._conv1d(f"{name}.linear1")
        local = self._conv1d(f"{name}.cam_layer.linear_local", dilation=dilation)
        squeeze, excite = (self._conv1d(f"{name}.cam_layer.linear{n}", bias=True) for n in (1, 2))

        def run(hidden: Tensor) -> Tensor:
            narrow = after(bottleneck(before(hidden)))
            context = narrow.mean(2, keepdim=True) + avg_pool1d(narrow, _SEGMENT, ceil_mode=True)
            gates = excite(squeeze(context).relu()).sigmoid().repeat_interleave(_SEGMENT, 2)
            return torch.cat([hidden, local(narrow) * gates[..., : hidden.shape[2]]], 1)

        return run

    def _conv1d(self, name: str, stride: int = 1, dilation: int = 1, bias: bool = False) -> _Layer:
        weight = self._weights.put(f"{name}.weight")
        offset = self._weights.put(f"{name}.bias") if bias else None
        return lambda hidden: conv1d(
            hidden, weight, offset, stride, weight.shape[2] // 2 * dilation, dilation
        )

    def _normed_conv2d(self, name: str, norm_name: str, stride: int) -> _Layer:
        weight, norm = self._weights.put(f"{name}.weight"), self._norm(norm_name)
        return lambda hidden: norm(conv2d(hidden, weight, None, (stride, 1), weight.shape[2] // 2))

    def _activation(self, name: str) -> _Layer:
        norm = self._norm(f"{name}.batchnorm")
        return lambda hidden: norm(hidden).relu_()

    def _norm(self, name: str, affine: bool = True) -> _Layer:
        mean, variance = (self._weights.put(f"{name}.running_{part}") for part in ("mean", "var"))
        gain, offset = (
            self._weights.put(f"{name}.{part}") if affine else None for part in ("weight", "bias")
        )
        return lambda hidden: batch_norm(hidden, mean, variance, gain, offset)
