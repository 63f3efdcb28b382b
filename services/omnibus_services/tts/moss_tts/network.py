"""A Qwen3 whose positions are a token and a code of each book, and the two heads that it comes with."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from transformers import Qwen3Config
from transformers.activations import ACT2FN

from omnibus_services.engine.codec.streaming import Frame
from omnibus_services.engine.kvcache.attention import CachedBatch
from omnibus_services.engine.layers.attention import Scratch
from omnibus_services.engine.layers.backbone import Decoder
from omnibus_services.engine.layers.codebooks import Books
from omnibus_services.engine.layers.delay_pattern import FREE, delayed, forced, undelayed
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import LAST_FRAME, NO_FRAME, FrameModel
from omnibus_services.engine.sampling import Sampler
from omnibus_services.engine.transformer import Layout, Transformer, rotary_frequencies
from omnibus_services.tts.frame_cache import new_cache
from omnibus_services.tts.frame_options import FrameOptions

_LOCAL_NAMES = {
    r"\.h\.": ".layers.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.ln_f\.": ".norm.",
    r"\.attn\.c_attn\.": ".self_attn.qkv_proj.",
    r"\.attn\.c_proj\.": ".self_attn.o_proj.",
    r"\.fc_in\.": ".up_proj.",
    r"\.fc_out\.": ".down_proj.",
}


class Network(FrameModel):
    """Each step also chooses whether to end. `settings` has a row for that, and one for each book."""

    ending_temperature: float

    def __init__(
        self,
        config: dict[str, Any],
        backbone: Decoder,
        tables: list[Tensor],
        weights: Weights,
        options: FrameOptions,
    ) -> None:
        self.books, self.blank = len(tables), config["audio_vocab_size"]
        self._backbone, self._codes = backbone, Books.of(tables, weights.placement)
        self._sampler = Sampler(weights.placement)
        self.cache = new_cache(backbone.layout, weights.placement, options)
        self.read_padding = [torch.tensor([0]), torch.zeros(1, self.books, dtype=torch.long)]
        self.step_padding = [torch.zeros(1, 1 + self.books, Sampler.SETTINGS), *self.read_padding]

    def read(self, batch: CachedBatch, tokens: Tensor, rows: Tensor) -> Tensor:
        return self._backbone(self._backbone.embed(tokens) + self._codes(rows), batch)

    @abstractmethod
    def fed(self, rows: list[Frame], start: int) -> tuple[NDArray[Any], ...]:
        """A step's inputs after `settings`. `start` is the token that opens the speech."""

    def rows_of(self, frames: NDArray[Any]) -> NDArray[Any]:
        return frames

    def frames_of(self, rows: list[Frame]) -> list[Frame]:
        return rows[-1:]


class DelayNetwork(Network):
    """A row that it makes is whether the speech has ended, and then the codes."""

    ending_temperature = 1.5

    def __init__(self, config: dict[str, Any], weights: Weights, options: FrameOptions) -> None:
        books = range(config["n_vq"])
        backbone = Decoder(Qwen3Config(**config["language_config"]), weights, "language_model")
        super().__init__(
            config, backbone, [weights.take(f"emb_ext.{n}.weight") for n in books], weights, options
        )
        self._slots = [config[f"audio_assistant_{kind}_slot_token_id"] for kind in ("gen", "delay")]
        self._ending = linear(weights.take("lm_heads.0.weight")[self._slots], None, weights.placement)
        self._head = linear(
            torch.cat([weights.take(f"lm_heads.{n + 1}.weight")[: self.blank] for n in books]),
            None,
            weights.placement,
        )
        self.step_padding += [self.read_padding[1], torch.tensor([False])]

    def step(
        self,
        batch: CachedBatch,
        settings: Tensor,
        tokens: Tensor,
        rows: Tensor,
        fixed: Tensor,
        is_last: Tensor,
    ) -> Tensor:
        hidden = self.read(batch, tokens[:, None], rows[:, None])[:, 0]
        chooses_end = self._sampler.draw(self._ending(hidden), settings[:, 0]).bool()
        ended = (tokens == self._slots[1]) | (chooses_end & (tokens == self._slots[0]))
        codes = self._sampler.draw(
            self._head(hidden).view(-1, self.blank), settings[:, 1:].flatten(0, 1)
        ).view_as(fixed)
        says = is_last * LAST_FRAME + 0 * hidden[:, 0].float()  # a code hides a NaN
        return torch.cat(
            [torch.stack([says, ended.float()], 1), torch.where(fixed == FREE, codes, fixed).float()], 1
        )

    def fed(self, rows: list[Frame], start: int) -> tuple[NDArray[Any], ...]:
        step, ended = len(rows), int(sum(row[0] for row in rows[-self.books :]))  # so many steps ago
        token, row = (self._slots[ended > 0], rows[-1][1:]) if rows else (start, [self.blank] * self.books)
        fixed = forced(step, step - ended + 1 if ended else np.inf, self.books, self.blank, self.blank)
        return np.array(token), np.array(row, np.int64), fixed, np.array(ended == self.books - 1)

    def rows_of(self, frames: NDArray[Any]) -> NDArray[Any]:
        return delayed(frames, self.blank, self.blank)

    def frames_of(self, rows: list[Frame]) -> list[Frame]:
        return undelayed(rows, self.books)


class LocalNetwork(Network):
    ending_temperature = 1.0

    def __init__(self, config: dict[str, Any], weights: Weights, options: FrameOptions) -> None:
        weights.rename(_LOCAL_NAMES)
        books, local = range(config["n_vq"]), config["gpt2_config"]
        backbone = Decoder(Qwen3Config(**config["qwen3_config"]), weights, "transformer")
        # A blank is zeros.
        tables = [pad(weights.take(f"audio_embeddings.{n}.weight"), (0, 0, 0, 1)) for n in books]
        super().__init__(config, backbone, tables, weights, options)
        self._slot: int = config["audio_assistant_slot_token_id"]
        self._ending = weights.linear("local_text_lm_head")
        # A head is tied to its book's table, so it may have been saved only once.
        heads = [(f"audio_lm_heads.{n}", f"audio_embeddings.{n}") for n in books]
        self._heads = [weights.linear(own if f"{own}.weight" in weights else tied) for own, tied in heads]
        count, size = local["n_head"], local["n_embd"] // local["n_head"]
        frequencies, activation = (
            rotary_frequencies(local["rope_base"], size),
            ACT2FN[local["activation_function"]],
        )
        layers = weights.count("local_transformer.layers")
        layout = Layout(
            layers,
            count,
            count,
            size,
            local["layer_norm_epsilon"],
            frequencies,
            interleaved=True,
            activation=activation,
        )
        self._local = Transformer(layout, weights, "local_transformer")
        weights.skip("text_lm_head.")

    def step(self, batch: CachedBatch, settings: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        scratch, codes = Scratch(tokens.device, self.books), []
        hidden = self._local(self.read(batch, tokens[:, None], rows[:, None]), scratch.next(1))[:, 0]
        ends = self._sampler.draw(self._ending(hidden), settings[:, 0]) * (tokens == self._slot)
        for book, head in enumerate(self._heads):
            codes.append(self._sampler.draw(head(hidden), settings[:, 1 + book]))
            if book + 1 < self.books:
                hidden = self._local(self._codes.one(book, codes[-1])[:, None], scratch.next(1))[:, 0]
        return torch.stack([ends * NO_FRAME + 0 * hidden[:, 0].float(), *(code.float() for code in codes)], 1)

    def fed(self, rows: list[Frame], start: int) -> tuple[NDArray[Any], ...]:
        token, row = (self._slot, rows[-1]) if rows else (start, [self.blank] * self.books)
        return np.array(token), np.array(row, np.int64)
