"""Implements the local variant on a GPT-2. Its local transformer also reads the choice to go on."""

from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import DepthCache
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.model import NO_FRAME, StepOutput
from omnibus_services.engine.sampling import penalise_recent
from omnibus_services.engine.transformer import Transformer
from omnibus_services.tts.moss_tts.network import MossLocalNetwork, load_gpt2

_PENALTY_FRAMES = 375  # The makers stop a segment here, so their penalty reaches no further.


class NanoNetwork(MossLocalNetwork):
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__(config, weights)
        weights.skip("local_transformer.wte.")  # Some checkpoints have this table, which is never read.
        self._go_on = self._embed(torch.tensor([[self.gen_token]], device=weights.placement.device))
        self.history_shape = (_PENALTY_FRAMES, self.num_codebooks)

    def _load_text_parts(
        self, config: dict[str, Any], weights: Weights
    ) -> tuple[Transformer, Embedding, Linear]:
        table, placement = weights.take("transformer.wte.weight"), weights.placement
        choices = [config["audio_assistant_slot_token_id"], config["audio_end_token_id"]]
        backbone = load_gpt2(config["gpt2_config"], weights, "transformer")
        return backbone, Embedding(table, placement), linear(table[choices], None, placement)

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        tokens: Tensor,
        stop_params: Tensor,
        params: Tensor,
        uniform: Tensor,
    ) -> StepOutput:
        recent, depth_cache = history.long(), DepthCache(tokens, self.num_codebooks + 1)

        def penalise(logits: Tensor, codebook: int) -> Tensor:
            return penalise_recent(logits, recent[:, None, :, codebook], params[:, None, -1:])

        hidden = self.read(attention, tokens[:, None], recent[:, -1:])
        # The codes count only if the choice is to go on, so one pass serves the choice and the first code.
        hidden = self._local(torch.cat([hidden, self._go_on.expand_as(hidden)], 1), depth_cache.advance(2))
        ends = self._sampler.sample(self._stop_head(hidden[:, 0]), stop_params, uniform[:, 0])
        codes, hidden = self.draw_codes(hidden[:, 1:], depth_cache, params, uniform[:, 1:], penalise)
        return StepOutput(codes, hidden, ends * (tokens == self.gen_token) * NO_FRAME)
