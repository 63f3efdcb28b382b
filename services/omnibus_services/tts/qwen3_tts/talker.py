"""The talker samples the first code of each frame, and the code predictor samples the others."""

from collections.abc import Sequence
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
from omnibus_services.engine.runner.model import NO_FRAME, StepOutput
from omnibus_services.engine.runner.speech_engine import FrameModel
from omnibus_services.engine.sampling import Sampler, SamplingParams
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies

_CONTROL_CODES = 1024  # These end the talker's vocabulary, and hold tags, languages and speakers.
_PREDICTOR = "talker.code_predictor"


class Talker(FrameModel):
    """A position is a text token plus, for each codebook, a row of one shared embedding table."""

    def __init__(self, config: dict[str, Any], weights: Weights, num_slots: int) -> None:
        placement = weights.placement
        self.num_codebooks: int = config["num_code_groups"]
        self.width: int = config["hidden_size"]
        self._backbone = Transformer(_transformer_config(config), weights, "talker.model", cached=True)
        self._head = weights.linear("talker.codec_head")
        self._embed_tokens = Embedding(weights.take("talker.model.text_embedding.weight"), placement)
        self._text_fc1, self._text_fc2 = (
            weights.linear(f"talker.text_projection.linear_fc{n}") for n in (1, 2)
        )

        self._predictor = Transformer(
            _transformer_config(config["code_predictor_config"]), weights, f"{_PREDICTOR}.model", cached=True
        )
        projection_name = f"{_PREDICTOR}.small_to_mtp_projection"
        widths_differ = config["code_predictor_config"]["hidden_size"] != self.width
        self._predictor_proj = weights.linear(projection_name) if widths_differ else lambda hidden: hidden
        later_codebooks = range(self.num_codebooks - 1)
        self._heads = [weights.linear(f"{_PREDICTOR}.lm_head.{codebook}") for codebook in later_codebooks]
        embeddings = [weights.take("talker.model.codec_embedding.weight")]
        embeddings += [
            weights.take(f"{_PREDICTOR}.model.codec_embedding.{codebook}.weight")
            for codebook in later_codebooks
        ]
        *self._codebook_offsets, self.pad_row = np.cumsum([0, *map(len, embeddings)]).tolist()
        self._embed_codes = Embedding(
            torch.cat([*embeddings, embeddings[0].new_zeros(1, self.width)]), placement
        )
        # These are the predictor's inputs for each codebook but the last, with its projection folded in.
        tables = self._embed_codes.rows.tensor_split(self._codebook_offsets[1:])[:-1]
        self._embed_for_predictor = [
            Embedding(self._predictor_proj(placement.put(table)) if widths_differ else table, placement)
            for table in tables
        ]

        self._eos_code: int = config["codec_eos_token_id"]
        codes = torch.arange(config["vocab_size"], device=placement.device)
        self._is_eos, self._is_control = codes == self._eos_code, codes >= len(codes) - _CONTROL_CODES
        self.cache_shape = self._backbone.config
        self._sampler = Sampler(placement, num_slots, len(codes))
        self._first_rows = torch.tensor(self._codebook_offsets, device=placement.device)
        self.history_shape = (1, self.num_codebooks)
        self.prefill_padding = {
            "tokens": torch.tensor(0),
            "rows": torch.zeros(self.num_codebooks, dtype=torch.long),
            "speaker": torch.zeros(self.width),
        }
        self.decode_padding = {
            "tokens": 0,
            "params": SamplingParams().as_row(),
            "predictor_params": SamplingParams().as_row(),
            "uniform": np.zeros(self.num_codebooks, np.float32),
            "may_end": False,
        }

    def rows_of(self, frames: NDArray[Any]) -> NDArray[np.int64]:
        rows: NDArray[np.int64] = frames.astype(np.int64) + self._codebook_offsets
        return rows

    def frame_of(self, rows: Sequence[int]) -> NDArray[np.int64]:
        frame: NDArray[np.int64] = np.subtract(rows, self._codebook_offsets)
        return frame

    def begin(self, slot: int) -> None:
        self._sampler.begin(slot, SamplingParams())

    def record(self, slots: Tensor, values: Tensor) -> None:
        self._sampler.count(slots, values[:, 0])

    def read(self, attention: CachedAttention, tokens: Tensor, rows: Tensor, speaker: Tensor) -> Tensor:
        hidden = self._embed(tokens, rows)
        return self._backbone(hidden + speaker.to(hidden.dtype), attention)

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        tokens: Tensor,
        params: Tensor,
        predictor_params: Tensor,
        uniform: Tensor,
        may_end: Tensor,
    ) -> StepOutput:
        hidden = self._backbone(self._embed(tokens[:, None], history.long() + self._first_rows), attention)
        banned = self._is_control & ~(self._is_eos & may_end[:, None])
        logits = self._head(hidden[:, 0]).masked_fill_(banned, -torch.inf)
        codes = [self._sampler(logits, attention.slots, params, uniform[:, 0])]
        depth_cache = DepthCache(hidden, self.num_codebooks)
        for codebook, head in enumerate(self._heads):
            latest = self._embed_for_predictor[codebook](codes[-1])[:, None]
            inputs = latest if codebook else torch.cat([self._predictor_proj(hidden), latest], 1)
            predicted = self._predictor(inputs, depth_cache.advance(inputs.shape[1]))
            codes.append(
                self._sampler.sample(head(predicted[:, -1]), predictor_params, uniform[:, codebook + 1])
            )
        return StepOutput(torch.stack(codes, 1), predicted, (codes[0] == self._eos_code) * NO_FRAME)

    def _embed(self, tokens: Tensor, rows: Tensor) -> Tensor:
        return self._text_fc2(silu(self._text_fc1(self._embed_tokens(tokens)))) + self._embed_codes(rows).sum(
            -2
        )


def _transformer_config(config: dict[str, Any]) -> TransformerConfig:
    # The config asks for rotary positions on three axes, but speech has the same position on all of them.
    return TransformerConfig(
        config["num_hidden_layers"],
        config["num_attention_heads"],
        config["num_key_value_heads"],
        config["head_dim"],
        config["rms_norm_eps"],
        rotary_frequencies(config["rope_theta"], config["head_dim"]),
        max_positions=config.get("max_position_embeddings"),
    )
