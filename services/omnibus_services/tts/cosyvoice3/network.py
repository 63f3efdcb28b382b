"""Implements CosyVoice3's language model: a Qwen2 that generates one speech token in each decode step."""

from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.token_lm import TokenLM, TokenLMConfig
from omnibus_services.engine.loading.weights import Weights

_CONTROL_TOKENS = 200  # These follow the speech tokens in the vocabulary, and each ends the speech.


class CosyVoiceNetwork(TokenLM):
    """Text has a table of its own, whose tokens are numbered from `first_text_token` in a prompt."""

    def __init__(self, config: Any, weights: Weights) -> None:
        rows = weights.take("speech_embedding.weight")
        self.first_text_token, self.first_control_token = len(rows), len(rows) - _CONTROL_TOKENS
        backbone = Backbone(config, weights, "llm.model.model")
        tokens = TokenLMConfig(
            range(self.first_control_token),
            range(self.first_control_token, len(rows)),
            ras_window=10,
            ras_excludes_repeat=True,
        )
        head, placement = weights.take("llm_decoder.weight"), weights.placement
        super().__init__(tokens, backbone, Embedding(rows, placement), head, placement)
        self._embed_text = backbone.embed
        weights.skip("llm.model.lm_head.")

    def read(self, attention: CachedAttention, tokens: Tensor) -> Tensor:
        is_text = tokens >= self.first_text_token
        text, speech = (
            self._embed_text((tokens - self.first_text_token) * is_text),
            self.embed(tokens * ~is_text),
        )
        return self.backbone(torch.where(is_text[..., None], text, speech), attention)
