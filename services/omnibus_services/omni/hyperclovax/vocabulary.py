"""Defines the tokens that are not text: speech units, image codes, and the control tokens around them."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from omnibus.errors import SetupError
from omnibus_services.omni.hyperclovax.aspect_ratios import GRID, SIZES

NUM_AUDIO_UNITS = 3**8


class OmniVocabulary:
    def __init__(self, config: dict[str, Any], tokenizer: Any, device: torch.device) -> None:
        self._ids: dict[str, int] = tokenizer.get_vocab()
        self._vocab_size: int = config["text_config"]["vocab_size"]
        self._device = device
        first_unit = config["discrete_audio_unit_0_id"]
        self.audio_units = range(first_unit, first_unit + NUM_AUDIO_UNITS)
        self.image_codes = range(config["discrete_image_unit_0_id"], self._vocab_size)
        self.control_tokens = {token for name, token in self._ids.items() if re.fullmatch(r"<\|.*\|>", name)}
        self.ratios = {self.token_id(f"vision_ratio_{ratio}"): ratio for ratio in SIZES}
        self.image_start, self.image_end = (
            self.token_id(f"discrete_image_{end}") for end in ("start", "end")
        )
        self.row_end, self.grid_end = self.token_id("vision_eol"), self.token_id("vision_eof")
        # Each modality has one placeholder for its codes and another for its embeddings.
        self.placeholders = {
            kind: (config[f"discrete_{kind}_token_id"], config[f"{kind}_token_id"])
            for kind in ("audio", "image")
        }

        self.any_ratio_mask = self._mask(self.ratios)
        self.ratio_masks = {ratio: self._mask([token]) for token, ratio in self.ratios.items()}
        code_mask = self._mask(self.image_codes)
        # The reference tool description has this marker before the codes, but the reference encoder omits it.
        self.first_code_mask = code_mask | self._mask(filter(None, [self._ids.get("<|vision_token|>")]))
        row = [*[code_mask] * GRID, self._mask([self.row_end])]
        self.grid_masks = [*row * GRID, self._mask([self.grid_end]), self._mask([self.image_end])]
        suppressed = [
            self.audio_units.stop,
            *(token for pair in self.placeholders.values() for token in pair),
        ]
        self.outside_image_mask = ~(code_mask | self._mask(suppressed))
        self.no_image_mask = self.outside_image_mask & ~self._mask([self.image_start])

    def token_id(self, name: str) -> int:
        if (token := self._ids.get(f"<|{name}|>")) is None:
            raise SetupError(f"The checkpoint's tokenizer has no <|{name}|>. Download it again.")
        return token

    def image_tokens(self, codes: list[int], ratio: str) -> list[int]:
        """Lay out an image's codes as the thinker's tokens."""
        tokens = [self.token_id(f"vision_ratio_{ratio}")]
        for start in range(0, len(codes), GRID):
            tokens += [*(self.image_codes[code] for code in codes[start : start + GRID]), self.row_end]
        return [*tokens, self.grid_end]

    def _mask(self, tokens: Iterable[int]) -> Tensor:
        mask = torch.zeros(self._vocab_size, dtype=torch.bool)
        mask[list(tokens)] = True
        return mask.to(self._device)
