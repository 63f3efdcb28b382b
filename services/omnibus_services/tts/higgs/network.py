"""Implements a backbone with a delay pattern: each decode step samples every codebook, and codebook k lags
k steps.
"""

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.layers.delay_pattern import FREE
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.speech_engine import LAST_FRAME, FrameModel
from omnibus_services.engine.sampling import Sampler
from omnibus_services.tts.frame_cache import allocate_kv_cache
from omnibus_services.tts.frame_options import FrameOptions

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
        options: FrameOptions,
    ) -> None:
        self.num_codebooks = num_codebooks = len(codes.sizes)
        self.bos_code, self.eos_code = codes.sizes[0] - 2, codes.sizes[0] - 1
        self._backbone, self._embed_codes, self._head = backbone, codes, head
        self.cache = allocate_kv_cache(backbone.config, placement, options)
        self._sampler = Sampler(placement)
        self._is_special = torch.arange(codes.sizes[0], device=placement.device) >= self.bos_code
        row = torch.zeros(1, num_codebooks, dtype=torch.long)
        self.prefill_padding = [torch.tensor([0]), row]
        self.decode_padding = [
            *self.prefill_padding,
            row,
            torch.zeros(1, RAS_WINDOW, num_codebooks, dtype=torch.long),
            torch.tensor([1]),
            torch.zeros(1, 2, num_codebooks, Sampler.NUM_PARAMS),
            torch.tensor([[False, False]]),
        ]

    def read(self, attention: CachedAttention, tokens: Tensor, rows: Tensor) -> Tensor:
        return self._backbone(self._embed(tokens, rows), attention, use_dual_ffn=tokens == AUDIO_TOKEN)

    def step(
        self,
        attention: CachedAttention,
        tokens: Tensor,
        rows: Tensor,
        forced: Tensor,
        recent: Tensor,
        max_repeats: Tensor,
        params_rows: Tensor,
        flags: Tensor,
    ) -> Tensor:
        """Run one decode step. `flags` says whether the speech may end, and whether this step is the last."""
        # Every decoded position is audio, so a backbone with a dual FFN always uses it here.
        hidden = self._backbone(self._embed(tokens, rows)[:, None], attention, use_dual_ffn=True)[:, 0]
        logits = self._head(hidden).view(len(hidden), self.num_codebooks, -1)
        allowed = logits.masked_fill(self._is_special, -torch.inf)
        allowed[:, 0, -1] = torch.where(flags[:, 0], logits[:, 0, -1], -torch.inf)
        codes = self._sampler.sample_with_ras(allowed, params_rows, recent, max_repeats)
        # Adding 0 * hidden exposes a NaN, which sampling would hide.
        finish_flag = flags[:, 1:] * LAST_FRAME + 0 * hidden[:, :1].float()
        return torch.cat([finish_flag, torch.where(forced == FREE, codes, forced).float()], 1)

    def _embed(self, tokens: Tensor, rows: Tensor) -> Tensor:
        return torch.where(
            tokens[..., None] == AUDIO_TOKEN,
            self._embed_codes(rows),
            self._backbone.embed(tokens.clamp(min=0)),
        )
