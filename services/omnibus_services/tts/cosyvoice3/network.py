"""A Qwen2 that reads text and writes one speech token a step."""

from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedBatch
from omnibus_services.engine.layers.backbone import Decoder
from omnibus_services.engine.layers.embedding import Table
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import NO_FRAME, FrameModel
from omnibus_services.engine.sampling import Sampler
from omnibus_services.tts.frame_cache import new_cache
from omnibus_services.tts.frame_options import FrameOptions

WINDOW = 10  # steps within which a token that comes again gives way to another
_CONTROL_TOKENS = 200  # after those of speech. Any of them ends it


class Network(FrameModel):
    def __init__(self, config: Any, weights: Weights, options: FrameOptions) -> None:
        placement, rows = weights.placement, weights.take("speech_embedding.weight")
        self.first_control = len(rows) - _CONTROL_TOKENS
        self._backbone = Decoder(config, weights, "llm.model.model")
        self._speech, self._head = Table(rows, placement), weights.linear("llm_decoder")
        weights.skip("llm.model.lm_head.")
        self.cache = new_cache(self._backbone.layout, placement, options)
        self._sampler = Sampler(placement)
        token, no = torch.tensor([0]), torch.tensor([False])
        self.read_padding = [token, no]
        self.step_padding = [
            token,
            torch.zeros(1, WINDOW, 1, dtype=torch.long),
            torch.zeros(1, 2, 1, Sampler.SETTINGS),
            no,
        ]

    def read(self, batch: CachedBatch, tokens: Tensor, is_text: Tensor) -> Tensor:
        words, speech = self._backbone.embed(tokens * is_text), self._speech(tokens * ~is_text)
        return self._backbone(torch.where(is_text[..., None], words, speech), batch)

    def step(
        self, batch: CachedBatch, tokens: Tensor, recent: Tensor, settings: Tensor, may_end: Tensor
    ) -> Tensor:
        hidden = self._backbone(self._speech(tokens)[:, None], batch)
        logits = self._head(hidden)
        logits[:, 0, self.first_control :].masked_fill_(~may_end[:, None], -torch.inf)
        chosen = self._sampler.draw_unworn(logits, settings, recent, torch.ones_like(tokens), another=True)
        says = (chosen >= self.first_control) * NO_FRAME + 0 * hidden[:, 0, :1].float()  # a token hides a NaN
        return torch.cat([says, chosen.float()], 1)
