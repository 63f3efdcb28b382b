"""A Qwen2 that reads text and writes one speech token a step."""

from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import NO_FRAME, FrameModel
from omnibus_services.engine.sampling import Sampler
from omnibus_services.tts.frame_cache import allocate_kv_cache
from omnibus_services.tts.frame_options import FrameOptions

WINDOW = 10  # steps within which a token that comes again gives way to another
_CONTROL_TOKENS = 200  # after those of speech. Any of them ends it


class Network(FrameModel):
    def __init__(self, config: Any, weights: Weights, options: FrameOptions) -> None:
        placement, rows = weights.placement, weights.take("speech_embedding.weight")
        self.first_control = len(rows) - _CONTROL_TOKENS
        self._backbone = Backbone(config, weights, "llm.model.model")
        self._speech, self._head = Embedding(rows, placement), weights.linear("llm_decoder")
        weights.skip("llm.model.lm_head.")
        self.cache = allocate_kv_cache(self._backbone.config, placement, options)
        self._sampler = Sampler(placement)
        token, no = torch.tensor([0]), torch.tensor([False])
        self.prefill_padding = [token, no]
        self.decode_padding = [
            token,
            torch.zeros(1, WINDOW, 1, dtype=torch.long),
            torch.zeros(1, 2, 1, Sampler.NUM_PARAMS),
            no,
        ]

    def read(self, attention: CachedAttention, tokens: Tensor, is_text: Tensor) -> Tensor:
        words, speech = self._backbone.embed(tokens * is_text), self._speech(tokens * ~is_text)
        return self._backbone(torch.where(is_text[..., None], words, speech), attention)

    def step(
        self, attention: CachedAttention, tokens: Tensor, recent: Tensor, settings: Tensor, may_end: Tensor
    ) -> Tensor:
        hidden = self._backbone(self._speech(tokens)[:, None], attention)
        logits = self._head(hidden)
        logits[:, 0, self.first_control :].masked_fill_(~may_end[:, None], -torch.inf)
        chosen = self._sampler.sample_with_ras(
            logits, settings, recent, torch.ones_like(tokens), exclude_repeat=True
        )
        says = (chosen >= self.first_control) * NO_FRAME + 0 * hidden[:, 0, :1].float()  # a token hides a NaN
        return torch.cat([says, chosen.float()], 1)
