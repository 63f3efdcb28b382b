"""Implements the codec's decoder: XCodec's at 24 kHz, with a projection after each codebook."""

from torch import Tensor

from omnibus_services.engine.codec.xcodec import XCodecDecoder
from omnibus_services.engine.loading.weights import Weights


class HiggsCodecDecoder(XCodecDecoder):
    def __init__(self, weights: Weights, num_codebooks: int, slots: int) -> None:
        super().__init__(weights, num_codebooks, slots, sample_rate=24_000)

    def _codebook(self, name: str) -> Tensor:
        weight, bias = self._weights.pair(f"{name}.project_out")
        return super()._codebook(name) @ weight.float().T + bias
