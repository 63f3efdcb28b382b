"""A backbone with a delay head: each step picks a code of every book, and book k lags k steps."""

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

AUDIO = -1  # in place of a token, where a position is a row of codes
WINDOW = 7  # steps in which a code's repeats are counted


class Network(FrameModel):
    """Each book has two codes beyond the codec's, which stand before its start and behind its end."""

    def __init__(
        self,
        backbone: Backbone,
        codes: CodebookEmbedding,
        head: Linear,
        placement: Placement,
        options: FrameOptions,
    ) -> None:
        self.num_codebooks = num_codebooks = len(codes.sizes)
        self.before, self.after = codes.sizes[0] - 2, codes.sizes[0] - 1
        self._backbone, self._codes, self._head = backbone, codes, head
        self.cache = allocate_kv_cache(backbone.config, placement, options)
        self._sampler = Sampler(placement)
        self._no_code = torch.arange(codes.sizes[0], device=placement.device) >= self.before
        row = torch.zeros(1, num_codebooks, dtype=torch.long)
        self.prefill_padding = [torch.tensor([0]), row]
        self.decode_padding = [
            *self.prefill_padding,
            row,
            torch.zeros(1, WINDOW, num_codebooks, dtype=torch.long),
            torch.tensor([1]),
            torch.zeros(1, 2, num_codebooks, Sampler.NUM_PARAMS),
            torch.tensor([[False, False]]),
        ]

    def read(self, attention: CachedAttention, tokens: Tensor, rows: Tensor) -> Tensor:
        return self._backbone(self._embed(tokens, rows), attention, use_dual_ffn=tokens == AUDIO)

    def step(
        self,
        attention: CachedAttention,
        tokens: Tensor,
        rows: Tensor,
        forced: Tensor,
        recent: Tensor,
        most_repeats: Tensor,
        settings: Tensor,
        flags: Tensor,
    ) -> Tensor:
        """`flags` say whether the speech may end here, and whether this step completes its last frame."""
        # A backbone with a second set of layers for audio has read all of its text by now.
        hidden = self._backbone(self._embed(tokens, rows)[:, None], attention, use_dual_ffn=True)[:, 0]
        logits = self._head(hidden).view(len(hidden), self.num_codebooks, -1)
        allowed = logits.masked_fill(self._no_code, -torch.inf)
        allowed[:, 0, -1] = torch.where(flags[:, 0], logits[:, 0, -1], -torch.inf)
        codes = self._sampler.sample_with_ras(allowed, settings, recent, most_repeats)
        says = flags[:, 1:] * LAST_FRAME + 0 * hidden[:, :1].float()  # a code hides a NaN
        return torch.cat([says, torch.where(forced == FREE, codes, forced).float()], 1)

    def _embed(self, tokens: Tensor, rows: Tensor) -> Tensor:
        return torch.where(
            tokens[..., None] == AUDIO, self._codes(rows), self._backbone.embed(tokens.clamp(min=0))
        )
