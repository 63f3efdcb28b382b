"""Loads Audex's language model, and builds its prompts."""

import json
from pathlib import Path
from typing import TypeVar

from transformers import ArceeConfig

from omnibus.errors import SetupError
from omnibus_services.engine.layers.backbone import Backbone, take_head
from omnibus_services.engine.layers.guided_lm import GuidedLM
from omnibus_services.engine.layers.token_lm import TokenLMConfig
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.tts.audex.files import LM_FOLDER, lm_shards

LM = TypeVar("LM", bound=GuidedLM)

_CHAT = (
    "<|im_start|>system\nYou are a helpful and harmless assistant.\n\nYou are not allowed to use any tools."
    "<|im_end|>\n<|im_start|>user\n{task}{text}<|im_end|>\n<|im_start|>assistant\n<think></think>{start}"
)


class Prompts:
    def __init__(self, folder: Path, task: str, kind: str) -> None:
        """`task` stands before the text. `kind` starts the names of the tokens that the answer is made of."""
        self._tokenizer = PromptTokenizer((folder / LM_FOLDER / "tokenizer.json").read_bytes())
        self._task, self._kind = task, kind

    def tokens(self, num_codes: int, *other_ends: str) -> TokenLMConfig:
        """Return what the model may draw."""
        tag_id = self._tokenizer.tag_id
        first, last = (tag_id(f"<{self._kind}codec_{code}>") for code in (0, num_codes - 1))
        if last - first != num_codes - 1:
            raise SetupError(f"The checkpoint's tokenizer has its {self._kind} codes out of order.")
        return TokenLMConfig(range(first, last + 1), [*map(tag_id, (f"<{self._kind}gen_end>", *other_ends))])

    def __call__(self, text: str) -> tuple[list[int], list[int]]:
        """Return the prompt, and the unconditional one, which has as many <unk> as the text has tokens."""
        prompt = self._encode(" {text}", text.strip())
        return prompt, self._encode("<unk>" * (len(prompt) - len(self._encode(""))))

    def _encode(self, field: str, text: str = "") -> list[int]:
        template = _CHAT.format(task=self._task, text=field, start=f"<{self._kind}gen_start>")
        return self._tokenizer.encode_template(template, text=text)


def load_lm(kind: type[LM], folder: Path, placement: Placement, tokens: TokenLMConfig) -> LM:
    """transformers lacks Nemotron's dense model, but Arcee has the same layers."""
    config = ArceeConfig(**json.loads((folder / LM_FOLDER / "config.json").read_bytes()))
    weights = Weights(folder / LM_FOLDER, placement, files=lm_shards(folder))
    backbone, head = Backbone(config, weights), take_head(config, weights)
    # A shard may also hold what the full model hears with.
    weights.skip("audio_encoder.", "audio_projector.")
    weights.check_all_taken()
    return kind(tokens, backbone, backbone.embed, head, placement)
