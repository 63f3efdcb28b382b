"""The talker picks the first code of a frame, and the code predictor the others."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import silu

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import DepthCache
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import NO_FRAME
from omnibus_services.engine.sampling import Sampler, SamplingParams
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies
from omnibus_services.tts.frame_cache import allocate_kv_cache
from omnibus_services.tts.frame_options import FrameOptions

_CONTROL_CODES = 1024  # the end of the talker's vocabulary: tags, languages and speakers
_PREDICTOR = "talker.code_predictor"


class Talker:
    """A position is a text token plus, for each book, a row of one table that holds all books."""

    def __init__(self, config: dict[str, Any], weights: Weights, options: FrameOptions) -> None:
        placement = weights.placement
        self.num_codebooks: int = config["num_code_groups"]
        self.width: int = config["hidden_size"]
        self._backbone = Transformer(_layout(config), weights, "talker.model")
        self._head = weights.linear("talker.codec_head")
        self._words = Embedding(weights.take("talker.model.text_embedding.weight"), placement)
        self._word_in, self._word_out = (
            weights.linear(f"talker.text_projection.linear_fc{n}") for n in (1, 2)
        )

        self._predictor = Transformer(
            _layout(config["code_predictor_config"]), weights, f"{_PREDICTOR}.model"
        )
        narrowing = f"{_PREDICTOR}.small_to_mtp_projection"
        widths_differ = config["code_predictor_config"]["hidden_size"] != self.width
        self._narrow = weights.linear(narrowing) if widths_differ else lambda hidden: hidden
        later_books = range(self.num_codebooks - 1)
        self._heads = [weights.linear(f"{_PREDICTOR}.lm_head.{codebook}") for codebook in later_books]
        tables = [weights.take("talker.model.codec_embedding.weight")]
        tables += [
            weights.take(f"{_PREDICTOR}.model.codec_embedding.{codebook}.weight") for codebook in later_books
        ]
        *self._first_rows, self.blank_row = np.cumsum([0, *map(len, tables)]).tolist()
        self._codes = Embedding(torch.cat([*tables, tables[0].new_zeros(1, self.width)]), placement)

        self._end: int = config["codec_eos_token_id"]
        codes = torch.arange(config["vocab_size"], device=placement.device)
        self._is_end, self._is_control = codes == self._end, codes >= len(codes) - _CONTROL_CODES
        self.cache = allocate_kv_cache(self._backbone.config, placement, options)
        self._sampler = Sampler(placement, self.cache.num_slots, len(codes))
        position = torch.tensor([0]), torch.zeros(1, self.num_codebooks, dtype=torch.long)
        self.prefill_padding = [*position, torch.zeros(1, self.width)]
        self.decode_padding = [
            *position,
            torch.tensor([[SamplingParams().as_row(0)] * self.num_codebooks]),
            torch.tensor([False]),
        ]

    def rows_of(self, frames: NDArray[Any]) -> NDArray[np.int64]:
        rows: NDArray[np.int64] = frames.astype(np.int64) + self._first_rows
        return rows

    def begin(self, slot: int) -> None:
        self._sampler.begin(slot, SamplingParams())

    def read(self, attention: CachedAttention, words: Tensor, rows: Tensor, speaker: Tensor) -> Tensor:
        hidden = self._embed(words, rows)
        return self._backbone(hidden + speaker.to(hidden.dtype), attention)

    def step(
        self, attention: CachedAttention, words: Tensor, rows: Tensor, settings: Tensor, may_end: Tensor
    ) -> Tensor:
        """`settings` is a row of `SamplingParams` for each book."""
        hidden = self._backbone(self._embed(words, rows)[:, None], attention)
        barred = self._is_control & ~(self._is_end & may_end[:, None])
        codes = [
            self._sampler(
                self._head(hidden[:, 0]).masked_fill_(barred, -torch.inf), attention.slots, settings[:, 0]
            )
        ]
        depth_cache = DepthCache(hidden.device, self.num_codebooks)
        for codebook, head in enumerate(self._heads):
            latest = self._codes(codes[-1] + self._first_rows[codebook])[:, None]
            inputs = latest if codebook else torch.cat([hidden, latest], 1)
            predicted = self._predictor(self._narrow(inputs), depth_cache.advance(inputs.shape[1]))
            codes.append(self._sampler.sample(head(predicted[:, -1]), settings[:, codebook + 1]))
        says = (codes[0] == self._end) * NO_FRAME + 0 * predicted[:, -1, 0].float()  # a code hides a NaN
        return torch.stack([says, *(code.float() for code in codes)], 1)

    def _embed(self, words: Tensor, rows: Tensor) -> Tensor:
        return self._word_out(silu(self._word_in(self._words(words)))) + self._codes(rows).sum(-2)


def _layout(config: dict[str, Any]) -> TransformerConfig:
    # The config asks for rotary positions on three axes, but speech has the same position on all of them.
    return TransformerConfig(
        config["num_hidden_layers"],
        config["num_attention_heads"],
        config["num_key_value_heads"],
        config["head_dim"],
        config["rms_norm_eps"],
        rotary_frequencies(config["rope_theta"], config["head_dim"]),
    )
