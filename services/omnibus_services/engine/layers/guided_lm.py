"""Adds classifier-free guidance to the one-token LM."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.token_lm import TokenLM, TokenLMConfig
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.model import StepOutput
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.engine.transformer import Transformer


class GuidedLM(TokenLM):
    """A guided sequence has a twin with the unconditional prompt, and one draw continues both.

    A sequence without guidance has no twin, and shares their steps as a single row.
    """

    has_twins = True

    def __init__(
        self,
        config: TokenLMConfig,
        backbone: Transformer,
        embed: Callable[[Tensor], Tensor],
        head: Tensor,
        placement: Placement,
    ) -> None:
        super().__init__(config, backbone, embed, head, placement)
        self.decode_padding |= {"scale": np.float32(1), "is_twin": False}

    def guided_utterance(
        self,
        prompt: Sequence[int],
        unconditional: Sequence[int],
        scale: float,
        params: NDArray[np.float32],
        limit: int,
        min_tokens: int = 0,
    ) -> Utterance:
        """The two prompts must have the same length. A `scale` of 1 means no guidance."""
        if len(prompt) != len(unconditional):
            raise ValueError(f"The prompts have {len(prompt)} and {len(unconditional)} tokens.")

        def row(tokens: Sequence[int], scale: float, is_twin: bool) -> Utterance:
            plain = self.utterance(tokens, params, limit, min_tokens)
            return replace(plain, steps={**plain.steps, "scale": [scale], "is_twin": [is_twin]})

        return replace(row(prompt, scale, False), twin=None if scale == 1 else row(unconditional, 1, True))

    def step(
        self, attention: CachedAttention, history: Tensor, step: Tensor, first_token: Tensor, **inputs: Tensor
    ) -> StepOutput:
        scale, is_twin = inputs.pop("scale")[:, None, None], inputs.pop("is_twin")[:, None]
        hidden = self.backbone(self.embed(self.input_tokens(history, step, first_token)), attention)
        # The head is linear, so guiding its input guides the logits. `where` keeps a neighbour's NaN out.
        guided = torch.lerp(hidden.roll(-1, 0).float(), hidden.float(), scale).to(hidden.dtype)
        hidden = torch.where(scale == 1, hidden, guided)
        output = self.draw(hidden, self.head(hidden), history, step, **inputs)
        return output._replace(values=torch.where(is_twin, output.values.roll(1, 0), output.values))
