"""Implements CosyVoice3's language model: a Qwen2 that generates one speech token in each decode step."""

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

RAS_WINDOW = 10  # A token that repeats within this many steps is sampled again.
_CONTROL_TOKENS = 200  # These follow the speech tokens in the vocabulary, and each ends the speech.


class CosyVoiceNetwork(FrameModel):
    def __init__(self, config: Any, weights: Weights, options: FrameOptions) -> None:
        placement, rows = weights.placement, weights.take("speech_embedding.weight")
        self.first_control_token = len(rows) - _CONTROL_TOKENS
        self._backbone = Backbone(config, weights, "llm.model.model")
        self._embed_speech, self._head = Embedding(rows, placement), weights.linear("llm_decoder")
        weights.skip("llm.model.lm_head.")
        self.cache = allocate_kv_cache(self._backbone.config, placement, options)
        self._sampler = Sampler(placement)
        token, false = torch.tensor([0]), torch.tensor([False])
        self.prefill_padding = [token, false]
        self.decode_padding = [
            token,
            torch.zeros(1, RAS_WINDOW, 1, dtype=torch.long),
            torch.zeros(1, 2, 1, Sampler.NUM_PARAMS),
            false,
        ]

    def read(self, attention: CachedAttention, tokens: Tensor, is_text: Tensor) -> Tensor:
        text, speech = self._backbone.embed(tokens * is_text), self._embed_speech(tokens * ~is_text)
        return self._backbone(torch.where(is_text[..., None], text, speech), attention)

    def step(
        self, attention: CachedAttention, tokens: Tensor, recent: Tensor, params_rows: Tensor, may_end: Tensor
    ) -> Tensor:
        hidden = self._backbone(self._embed_speech(tokens)[:, None], attention)
        logits = self._head(hidden)
        logits[:, 0, self.first_control_token :].masked_fill_(~may_end[:, None], -torch.inf)
        sampled = self._sampler.sample_with_ras(
            logits, params_rows, recent, torch.ones_like(tokens), exclude_repeat=True
        )
        # Adding 0 * hidden exposes a NaN, which sampling would hide.
        finish_flag = (sampled >= self.first_control_token) * NO_FRAME + 0 * hidden[:, 0, :1].float()
        return torch.cat([finish_flag, sampled.float()], 1)
