"""Implements a backbone with a delay pattern: each decode step samples every codebook, and codebook k lags
k steps.
"""

import numpy as np
import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.layers.delay_pattern import force_codes
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.model import LAST_FRAME, StepOutput
from omnibus_services.engine.runner.speech_engine import FrameModel
from omnibus_services.engine.sampling import Sampler, SamplingParams

AUDIO_TOKEN = -1  # This takes the place of a token where a position holds a row of codes.
RAS_WINDOW = 7  # A code's repeats are counted over this many steps.


class HiggsNetwork(FrameModel):
    """Each codebook has two codes beyond the codec's, which mark the start and the end of the audio."""

    def __init__(
        self,
        backbone: Backbone,
        codes: CodebookEmbedding,
        head: Linear,
        placement: Placement,
    ) -> None:
        self.num_codebooks = num_codebooks = len(codes.sizes)
        self.bos_code, self.eos_code = codes.sizes[0] - 2, codes.sizes[0] - 1
        self._backbone, self._embed_codes, self._head = backbone, codes, head
        self.cache_shape = backbone.config
        self._sampler = Sampler(placement)
        self._is_special = torch.arange(codes.sizes[0], device=placement.device) >= self.bos_code
        self.history_shape = (max(RAS_WINDOW, num_codebooks), num_codebooks)
        self.prefill_padding = {
            "tokens": torch.tensor(0),
            "rows": torch.zeros(num_codebooks, dtype=torch.long),
        }
        self.decode_padding = {
            "step": 0,
            "tokens": 0,
            "max_repeats": 1,
            "params": [SamplingParams().as_row()] * 2,
            "uniform": np.zeros((2, num_codebooks), np.float32),
        }

    def read(self, attention: CachedAttention, tokens: Tensor, rows: Tensor) -> Tensor:
        return self._backbone(self._embed(tokens, rows), attention, use_dual_ffn=tokens == AUDIO_TOKEN)

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        step: Tensor,
        tokens: Tensor,
        max_repeats: Tensor,
        params: Tensor,
        uniform: Tensor,
    ) -> StepOutput:
        recent, num_codebooks = history.long(), self.num_codebooks
        # Every decoded position is audio, so a backbone with a dual FFN always uses it here.
        hidden = self._backbone(self._embed(tokens[:, None], recent[:, -1:]), attention, use_dual_ffn=True)[
            :, 0
        ]
        logits = self._head(hidden).view(len(hidden), num_codebooks, -1)
        may_end = step >= num_codebooks  # Until then, the history also holds the end of the reference audio.
        allowed = logits.masked_fill(self._is_special, -torch.inf)
        allowed[:, 0, -1] = torch.where(may_end, logits[:, 0, -1], -torch.inf)
        codes = self._sampler.sample_with_ras(allowed, params, uniform, recent[:, -RAS_WINDOW:], max_repeats)
        steps_since_end = (recent[:, -num_codebooks:, 0] == self.eos_code).sum(1) * may_end
        has_ended = steps_since_end > 0
        codes = force_codes(codes, step, steps_since_end + has_ended, self.bos_code, self.eos_code)
        is_last = has_ended & (steps_since_end == num_codebooks - 2)
        return StepOutput(codes, hidden, is_last * LAST_FRAME)

    def _embed(self, tokens: Tensor, rows: Tensor) -> Tensor:
        return torch.where(
            tokens[..., None] == AUDIO_TOKEN,
            self._embed_codes(rows),
            self._backbone.embed(tokens.clamp(min=0)),
        )
