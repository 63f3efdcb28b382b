"""Decodes a sentence's codes: the flow continues the reference's mels, and Vocos makes them audible."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.codec.segments import Decoding, WindowedVocoder
from omnibus_services.engine.diffusion.guidance import apply_guidance
from omnibus_services.engine.layers.vocos import Vocos
from omnibus_services.engine.loading.device import Placement, make_generator
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.tts.vevo2.files import FLOW, VOCODER, read_config
from omnibus_services.tts.vevo2.flow import MELS_PER_CODE, STEPS, Flow

_GUIDANCE_SCALE = 2
_RESCALED_SHARE = 0.75  # This much of the guided velocity is rescaled to the conditional one's deviation.


@dataclass(frozen=True)
class Reference(CodecState):
    """The default is no reference, which the warm-up uses."""

    codes: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    mels: Tensor = field(default_factory=lambda: torch.zeros(0))


class VevoCodec:
    def __init__(self, folder: Path, placement: Placement) -> None:
        sizes = read_config(folder / FLOW / "config.json")["model"]["flow_matching_transformer"]
        self.flow = Flow(
            Weights(folder / FLOW, placement.as_fp32), sizes["hidden_size"] // sizes["num_heads"]
        )
        self._condition = PaddedBatch(self.flow.condition, placement, "Flow, conditions")
        self._velocity = PaddedBatch(self.flow.velocity, placement, "Flow, one pass")
        self._num_mels = sizes["mel_dim"]

        audio = read_config(folder / VOCODER / "config.json")["preprocess"]
        self.sample_rate, hop = audio["sample_rate"], audio["hop_size"]
        self.frame_samples = MELS_PER_CODE * hop
        weights = Weights(folder / VOCODER, placement.as_fp32)
        vocos = Vocos(weights, hop)
        weights.check_all_taken()
        self._vocoder = WindowedVocoder(vocos, vocos.context, self.sample_rate / hop, placement)

    def decode(self, frames: Tensor, reference: Reference) -> Decoding:
        codes = torch.cat([reference.codes, frames[:, 0].long()])
        length, start = MELS_PER_CODE * len(codes), len(reference.mels)
        conditions = yield from self._condition(1 + length, codes=codes)
        condition, no_condition = conditions[1:], conditions[:1].expand(length - start, -1)
        mels = torch.randn(length - start, self._num_mels, generator=make_generator(reference.seed))
        for step in torch.arange(STEPS):
            # The unconditional pass omits the reference, so it is a shorter row, in a call of its own.
            continued = torch.cat([reference.mels, mels])
            conditional = (yield from self._velocity(length, mels=continued, condition=condition, step=step))[
                start:
            ]
            unconditional = yield from self._velocity(len(mels), mels=mels, condition=no_condition, step=step)
            guided = apply_guidance(conditional, unconditional, _GUIDANCE_SCALE)
            mels = mels + guided.lerp(guided * conditional.std() / guided.std(), _RESCALED_SHARE) / STEPS
        # The first few mels complete the reference's last code, and so are not part of the sentence.
        yield from self._vocoder(mels, len(mels) % MELS_PER_CODE)
