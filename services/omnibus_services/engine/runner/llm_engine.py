"""Runs a chat model on the engine: prompts with media, sampling with penalties, and preemption."""

from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.sizing import CacheSize
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.engine import Engine
from omnibus_services.engine.runner.model import AutoregressiveModel, StepOutput
from omnibus_services.engine.runner.sequence import SequenceInputs, SequenceState
from omnibus_services.engine.runner.transfer import upload
from omnibus_services.engine.sampling import Sampler, SamplingParams
from omnibus_services.runtime.jobs import Call, Until

# A chat is admitted with room for this much of its reply, and takes further pages as it needs them.
RESERVED_TOKENS = 128


@dataclass(frozen=True)
class MediaEmbeddings:
    """These embeddings replace the prompt's tokens from `start` on."""

    start: int
    embeddings: Tensor
    digest: bytes  # This identifies the input from which the embeddings were made.


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]  # The last token is never replaced by media.
    media: Sequence[MediaEmbeddings] = ()
    conversation_id: str | None = None

    @property
    def keys(self) -> list[Hashable]:
        """Two prompts share a cached prefix as far as their keys are equal."""
        keys: list[Hashable] = list(self.tokens)
        for item in self.media:
            span = range(len(item.embeddings))
            keys[item.start : item.start + len(span)] = [(item.digest, offset) for offset in span]
        return keys


@dataclass
class Chat:
    sequence: SequenceState
    # This has the prompt's last token and then the reply. All but the latest are in the KV cache.
    tokens: list[int] = field(default_factory=list)
    is_restricted: bool = False


class _TextModel(AutoregressiveModel):
    history_shape = (1, 1)

    def __init__(self, backbone: Backbone, head: Linear, placement: Placement, num_slots: int) -> None:
        self.backbone, self._head, self._group = backbone, head, placement.group
        vocab_size, width = backbone.embed.rows.shape
        self.sampler = Sampler(placement, num_slots, vocab_size)
        self.cache_shape = backbone.config
        self.prefill_padding = {"embedded": torch.zeros(width, dtype=placement.dtype)}
        self.decode_padding = {"params": SamplingParams().as_row(), "uniform": np.float32(0)}

    def read(self, attention: CachedAttention, embedded: Tensor) -> Tensor:
        return self.backbone(self._group.broadcast(embedded), attention)

    def step(
        self, attention: CachedAttention, history: Tensor, params: Tensor, uniform: Tensor
    ) -> StepOutput:
        hidden = self.read(attention, self.backbone.embed(history[:, 0].long()))[:, 0]
        return StepOutput(self.sampler(self._head(hidden), attention.slots, params, uniform)[:, None], hidden)

    def record(self, slots: Tensor, values: Tensor) -> None:
        self.sampler.count(slots, values[:, 0])


class LLMEngine:
    def __init__(self, backbone: Backbone, head: Linear, placement: Placement, size: CacheSize) -> None:
        self.num_slots, self.context = size.slots, size.context
        self.vocab_size = len(backbone.embed.rows)
        self._device = placement.device
        self._model = _TextModel(backbone, head, placement, size.slots)
        self._engine = Engine(self._model, placement, size)

    @contextmanager
    def open_chat(self, prompt: Prompt, params: SamplingParams, output: Sequence[int] = ()) -> Iterator[Chat]:
        """Claim a slot. Call this from a job, which runs on the device thread.

        A preempted chat resumes with its `output` so far, and recomputes what the cache has lost.
        """
        whole = Prompt([*prompt.tokens, *output], prompt.media)
        inputs = SequenceInputs(
            whole.keys[:-1],
            partial(self._embed, whole),
            {"params": [params.as_row()]},
            history=whole.tokens[-1],
            num_steps=RESERVED_TOKENS,
            seed=params.seed,
            first_step=len(output),
            conversation_id=prompt.conversation_id,
        )
        with self._engine.claim_slot() as slot, self._engine.open_sequence(slot, inputs) as sequence:
            self._model.sampler.begin(slot, params, prompt.tokens, output)
            chat = Chat(sequence, [whole.tokens[-1]])
            try:
                yield chat
            finally:
                self._engine.cache_outputs(sequence, chat.tokens[:-1])

    def restrict(self, chat: Chat, allowed: Tensor | None) -> None:
        """Limit the next tokens to a mask over the vocabulary. The first call must precede the first token.

        No step of such a chat starts before the last is read, since that token may change the mask.
        """
        chat.is_restricted = True
        self._model.sampler.restrict(chat.sequence.slot, allowed)

    def next_token(self, chat: Chat) -> Generator[Call | Until, Any, int]:
        """Prefill the prompt the first time, then decode one token. Use it with `yield from` in a job."""
        if is_first := len(chat.tokens) == 1:
            yield from self._engine.prefill(chat.sequence)
        (token,) = yield from self._engine.next_output(chat.sequence, not (is_first or chat.is_restricted))
        chat.tokens.append(int(token))
        return chat.tokens[-1]

    def make_room(self, chat: Chat) -> bool:
        """Return whether the chat may have room for its next token. If not, close the chat and resume it."""
        engine, sequence = self._engine, chat.sequence
        return not engine.queue.should_give_way(sequence) and engine.reserve(sequence, sequence.length + 1)

    @torch.inference_mode()
    def _embed(self, prompt: Prompt, span: slice) -> dict[str, Tensor]:
        start, stop = span.start, span.stop
        embedded = self._model.backbone.embed(upload(np.array(prompt.tokens[span]), self._device))
        for item in prompt.media:
            first, last = max(item.start, start), min(item.start + len(item.embeddings), stop)
            if first < last:
                embedded[first - start : last - start] = item.embeddings[
                    first - item.start : last - item.start
                ]
        return {"embedded": embedded}
