"""Streams XCodec's decoder, in transformers' layout: a sum of codebooks, and a DAC that looks ahead."""

from functools import partial

from torch import Tensor

from omnibus_services.engine.centred import Centred
from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.convolutions import Layer, chain, convolution, load_snake, stateless
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.loading.weights import Weights

_NAME = "acoustic_decoder"


class XCodecDecoder:
    """Its sizes are read from its tensors, since a checkpoint may have no configuration for it."""

    def __init__(self, weights: Weights, num_codebooks: int, slots: int, sample_rate: int) -> None:
        self.sample_rate = sample_rate
        self.conv_state = ConvState(weights.placement, slots)
        self.frame_width = num_codebooks
        self._weights = weights
        self._centred = centred = Centred(self.conv_state)
        self.codebooks = CodebookEmbedding.concatenate(
            [self._codebook(f"quantizer.quantizers.{n}") for n in range(num_codebooks)], weights.placement
        )
        layers = [
            stateless(weights.linear("fc2")),
            centred.convolution(*weights.pair(f"{_NAME}.conv1")),
            *(self._block(f"{_NAME}.block.{n}") for n in range(weights.count(f"{_NAME}.block"))),
            load_snake(self._weights, f"{_NAME}.snake1"),
            centred.convolution(*weights.pair(f"{_NAME}.conv2")),
        ]
        align, self.lag = centred.align_to_frames(1)
        self._layers, self.frame_samples = chain(*layers, align), centred.rate

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        latents = self.codebooks(self._centred.begin(slots, starts, frames))
        return self._layers(latents, slots)[..., 0].clamp(-1, 1)

    def _codebook(self, name: str) -> Tensor:
        return self._weights.take(f"{name}.codebook.embed").float()

    def _block(self, name: str) -> Layer:
        weight, bias = self._weights.pair(f"{name}.conv_t1")
        stride = weight.shape[2] // 2
        return chain(
            load_snake(self._weights, f"{name}.snake1"),
            self._centred.upsampling(weight, bias, stride, padding=-(-stride // 2)),
            *(
                self._centred.residual(
                    len(bias), partial(self._residual_branch, f"{name}.res_unit{n}", dilation)
                )
                for n, dilation in enumerate((1, 3, 9), 1)
            ),
        )

    def _residual_branch(self, name: str, dilation: int) -> Layer:
        return chain(
            load_snake(self._weights, f"{name}.snake1"),
            self._centred.convolution(*self._weights.pair(f"{name}.conv1"), dilation),
            load_snake(self._weights, f"{name}.snake2"),
            convolution(self.conv_state, *self._weights.pair(f"{name}.conv2")),
        )
