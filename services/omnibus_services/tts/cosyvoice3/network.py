"""Implements CosyVoice3's language model: a Qwen2 that generates one speech token in each decode step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.model import NO_FRAME, StepOutput
from omnibus_services.engine.runner.speech_engine import FrameModel
from omnibus_services.engine.sampling import Sampler, SamplingParams

RAS_WINDOW = 10  # A token that repeats within this many steps is sampled again.
_CONTROL_TOKENS = 200  # These follow the speech tokens in the vocabulary, and each ends the speech.


class CosyVoiceNetwork(FrameModel):
    def __init__(self, config: Any, weights: Weights) -> None:
        placement, rows = weights.placement, weights.take("speech_embedding.weight")
        self.first_control_token = len(rows) - _CONTROL_TOKENS
        self._backbone = Backbone(config, weights, "llm.model.model")
        self._embed_speech, self._head = Embedding(rows, placement), weights.linear("llm_decoder")
        weights.skip("llm.model.lm_head.")
        self.cache_shape = self._backbone.config
        self._sampler = Sampler(placement)
        self.history_shape = (RAS_WINDOW, 1)
        self.prefill_padding = {"tokens": torch.tensor(0), "is_text": torch.tensor(False)}
        self.decode_padding = {
            "first_token": 0,
            "params": [SamplingParams().as_row()] * 2,
            "uniform": np.zeros((2, 1), np.float32),
            "may_end": False,
        }

    def read(self, attention: CachedAttention, tokens: Tensor, is_text: Tensor) -> Tensor:
        text, speech = self._backbone.embed(tokens * is_text), self._embed_speech(tokens * ~is_text)
        return self._backbone(torch.where(is_text[..., None], text, speech), attention)

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        first_token: Tensor,
        params: Tensor,
        uniform: Tensor,
        may_end: Tensor,
    ) -> StepOutput:
        """`history` is -1 before the first step, whose input is the prompt's last token, `first_token`."""
        recent = history.long()
        tokens = torch.where(recent[:, -1] < 0, first_token[:, None], recent[:, -1])
        hidden = self._backbone(self._embed_speech(tokens), attention)
        logits = self._head(hidden)
        logits[:, 0, self.first_control_token :].masked_fill_(~may_end[:, None], -torch.inf)
        sampled = self._sampler.sample_with_ras(
            logits, params, uniform, recent, torch.ones_like(first_token), exclude_repeat=True
        )
        return StepOutput(sampled, hidden, (sampled[:, 0] >= self.first_control_token) * NO_FRAME)
