"""Implements a speech LM that draws one token in each decode step."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus_services.engine.codec.decoder import CodecFrame, CodecState
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.model import NO_FRAME, StepOutput
from omnibus_services.engine.runner.speech_engine import FrameModel, Utterance
from omnibus_services.engine.sampling import Sampler, SamplingParams, penalise_recent
from omnibus_services.engine.transformer import Transformer

_NO_TOKEN = -1


@dataclass(frozen=True)
class TokenLMConfig:
    """Tokens are ids in the model's vocabulary. The head computes only those that may be drawn."""

    codes: range  # These tokens are the codec's codes, in order.
    end_tokens: Collection[int]
    text_tokens: Collection[int] = ()  # A model that writes text between its codes may also draw these.
    ras_window: int = 0  # A token that repeats within this many steps is sampled again.
    ras_excludes_repeat: bool = False
    penalty_window: int = 0  # The repetition penalty acts on this many of the latest tokens.
    penalises_prompt: bool = False


class TokenLM(FrameModel):
    """A model with other inputs than tokens overrides `read` or `step`, and calls `draw`."""

    def __init__(
        self,
        config: TokenLMConfig,
        backbone: Transformer,
        embed: Callable[[Tensor], Tensor],
        head: Tensor,
        placement: Placement,
        head_bias: Tensor | None = None,
    ) -> None:
        self.config, self.backbone, self.embed = config, backbone, embed
        ends = sorted(config.end_tokens)
        tokens = torch.tensor([*sorted({*config.codes, *config.text_tokens} - set(ends)), *ends])
        self.head = linear(head[tokens], None if head_bias is None else head_bias[tokens], placement)
        self._first_end = len(tokens) - len(ends)
        # A token that the head lacks has a spare column. So has `_NO_TOKEN`, which reads the last entry.
        columns = torch.full((len(head) + 1,), len(tokens)).index_put_((tokens,), torch.arange(len(tokens)))
        self._tokens, self._columns = tokens.to(placement.device), columns.to(placement.device)
        self._sampler = Sampler(placement)
        self.cache_shape = backbone.config
        self.history_shape = (max(config.ras_window, config.penalty_window, 1), 1)
        self.prefill_padding = {"tokens": torch.tensor(0)}
        attempts = 2 if config.ras_window else 1
        self.decode_padding: dict[str, Any] = {
            "step": 0,
            "first_token": 0,
            "params": [SamplingParams().as_row()] * attempts,
            "uniform": np.zeros((attempts, 1), np.float32),
            "min_tokens": 0,
        }

    def utterance(
        self,
        prompt: Sequence[int],
        params: NDArray[np.float32],
        limit: int,
        min_tokens: int = 0,
        codec_state: CodecState | None = None,
    ) -> Utterance:
        """`params` is a row of sampling parameters, or with RAS a row for each attempt."""
        history = np.full(self.history_shape, _NO_TOKEN)
        if self.config.penalises_prompt:
            history[-len(prompt) :, 0] = prompt[-len(history) :]
        return Utterance(
            {"tokens": torch.tensor(prompt[:-1])},
            prompt[:-1],
            {"first_token": [prompt[-1]], "params": [np.atleast_2d(params)], "min_tokens": [min_tokens]},
            limit,
            history,
            codec_state or CodecState(),
            self.frames_of,
        )

    def frames_of(self, tokens: list[CodecFrame]) -> list[CodecFrame]:
        """Return the latest token as a code, or nothing if it is text."""
        codes = self.config.codes
        return [tokens[-1] - np.float32(codes.start)] if int(tokens[-1][0]) in codes else []

    def read(self, attention: CachedAttention, tokens: Tensor) -> Tensor:
        return self.backbone(self.embed(tokens), attention)

    def step(
        self, attention: CachedAttention, history: Tensor, step: Tensor, first_token: Tensor, **inputs: Tensor
    ) -> StepOutput:
        hidden = self.backbone(self.embed(self.input_tokens(history, step, first_token)), attention)
        return self.draw(hidden, self.head(hidden), history, step, **inputs)

    @staticmethod
    def input_tokens(history: Tensor, step: Tensor, first_token: Tensor) -> Tensor:
        """The first step reads the prompt's last token, and each later one reads the latest output."""
        return torch.where(step == 0, first_token, history[:, -1, 0].long())[:, None]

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
        """Sample a token from the head's logits, which are [rows, 1, columns]."""
        config = self.config
        recent = self._columns[history.long().clamp(max=len(self._columns) - 1)]
        if config.penalty_window:
            logits = penalise_recent(logits, recent[:, -config.penalty_window :].mT, params[:, :1, -1:])
        logits[:, 0, self._first_end :].masked_fill_((step < min_tokens)[:, None], -torch.inf)
        if config.ras_window:
            recent, once = recent[:, -config.ras_window :], torch.ones_like(step)
            columns = self._sampler.sample_with_ras(
                logits, params, uniform, recent, once, config.ras_excludes_repeat
            )
        else:
            columns = self._sampler.sample_codebooks(logits, params[:, 0], uniform[:, 0])
        return StepOutput(self._tokens[columns], hidden, (columns[:, 0] >= self._first_end) * NO_FRAME)
