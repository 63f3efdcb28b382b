"""Draws XCodec's codebooks in turn, one in each decode step."""

import numpy as np
import torch
from torch import Tensor

from omnibus_services.engine.codec.decoder import CodecFrame
from omnibus_services.engine.layers.guided_lm import GuidedLM
from omnibus_services.engine.runner.model import StepOutput

NUM_CODEBOOKS = 4


class InterleavedLM(GuidedLM):
    def frames_of(self, tokens: list[CodecFrame]) -> list[CodecFrame]:
        if len(tokens) % NUM_CODEBOOKS:
            return []
        codes = self.config.codes
        return [(np.concatenate(tokens[-NUM_CODEBOOKS:]) - codes.start) % (len(codes) // NUM_CODEBOOKS)]

    def draw(
        self,
        hidden: Tensor,
        logits: Tensor,
        history: Tensor,
        step: Tensor,
        params: Tensor,
        uniform: Tensor,
        min_tokens: Tensor,
    ) -> StepOutput:
        # The end token follows the last codebook, so it counts as the first: a sound ends on a whole frame.
        size = len(self.config.codes) // NUM_CODEBOOKS
        codebooks = torch.arange(logits.shape[2], device=logits.device) // size % NUM_CODEBOOKS
        logits.masked_fill_(codebooks != step[:, None, None] % NUM_CODEBOOKS, -torch.inf)
        return super().draw(hidden, logits, history, step, params, uniform, min_tokens)
