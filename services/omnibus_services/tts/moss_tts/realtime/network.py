"""Implements two Qwen3s: a backbone, and a local transformer that has its own embeddings."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Qwen3Config

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import DepthCache
from omnibus_services.engine.layers.backbone import convert_config
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.model import NO_FRAME, StepOutput
from omnibus_services.engine.sampling import SamplingParams, penalise_recent
from omnibus_services.engine.transformer import Transformer
from omnibus_services.tts.moss_tts.network import MossDepthNetwork

_PENALTY_FRAMES = 50
# A config may leave out the values that the makers' class has by default.
_LOCAL_DEFAULTS = {
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}


class RealtimeNetwork(MossDepthNetwork):
    """After the codec's codes come the pad code, one that starts the speech, and one that ends it."""

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        codebooks, pad_code, placement = range(config["rvq"]), config["audio_pad_token"], weights.placement
        super().__init__(
            Transformer(
                convert_config(Qwen3Config(**config["language_config"])),
                weights,
                "language_model",
                cached=True,
            ),
            Embedding(weights.take("embed_tokens.0.weight"), placement),
            [weights.take(f"embed_tokens.{n + 1}.weight") for n in codebooks],
            pad_code,
            placement,
        )
        weights.skip("language_model.embed_tokens.")  # The makers' code never reads this copy.
        local = {key: config["local_config"].get(key, value) for key, value in _LOCAL_DEFAULTS.items()}
        self._local = Transformer(
            convert_config(Qwen3Config(**local)), weights, "local_transformer.model", cached=True
        )
        self._embed_local = CodebookEmbedding.concatenate(
            [weights.take(f"local_transformer.model.embed_tokens.{n}.weight") for n in codebooks[:-1]],
            placement,
        )
        # The heads give only the codec's codes, and the first also the end, in the pad code's place.
        first, *rest = (weights.take(f"local_transformer.local_lm_heads.{n}.weight") for n in codebooks)
        heads = [first[[*range(pad_code), pad_code + 2]], *(head[:pad_code] for head in rest)]
        self._heads = [linear(head, None, placement) for head in heads]
        self.history_shape = (_PENALTY_FRAMES, self.num_codebooks)
        self.decode_padding = {
            "step": 0,
            "tokens": 0,
            "params": SamplingParams().as_row(),
            "uniform": np.zeros(self.num_codebooks, np.float32),
        }

    def history_of(self, prompt_rows: NDArray[Any]) -> NDArray[Any]:
        """The first step reads the start code. Each of these lies just past its head, so has no penalty."""
        return np.array([self.pad_code + 1, *prompt_rows[-1, 1:]])

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        step: Tensor,
        tokens: Tensor,
        params: Tensor,
        uniform: Tensor,
    ) -> StepOutput:
        recent, depth_cache = history.long(), DepthCache(tokens, self.num_codebooks)

        def adjust(logits: Tensor, codebook: int) -> Tensor:
            logits = penalise_recent(logits, recent[:, None, :, codebook], params[:, None, -1:])
            if not codebook:  # The speech has at least one frame.
                logits[:, 0, self.pad_code].masked_fill_(step == 0, -torch.inf)
            return logits

        hidden = self._local(self.read(attention, tokens[:, None], recent[:, -1:]), depth_cache.advance(1))
        codes, hidden = self.draw_codes(hidden, depth_cache, params, uniform, adjust)
        return StepOutput(codes, hidden, (codes[:, 0] == self.pad_code) * NO_FRAME)
