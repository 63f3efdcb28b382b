"""The tokens that are no text: units of speech, codes of pictures, and the marks around them."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from omnibus.errors import SetupError
from omnibus_services.omni.hyperclovax.aspect_ratios import GRID, SIZES

UNITS = 3**8


class Vocabulary:
    def __init__(self, config: dict[str, Any], tokenizer: Any, device: torch.device) -> None:
        self._ids: dict[str, int] = tokenizer.get_vocab()
        self._size: int = config["text_config"]["vocab_size"]
        self._device = device
        first_unit = config["discrete_audio_unit_0_id"]
        self.units = range(first_unit, first_unit + UNITS)
        self.codes = range(config["discrete_image_unit_0_id"], self._size)
        self.marks = {token for name, token in self._ids.items() if re.fullmatch(r"<\|.*\|>", name)}
        self.ratios = {self.named(f"vision_ratio_{ratio}"): ratio for ratio in SIZES}
        self.picture_start, self.picture_end = (
            self.named(f"discrete_image_{end}") for end in ("start", "end")
        )
        self.row_end, self.grid_end = self.named("vision_eol"), self.named("vision_eof")
        # For each kind of medium: where its codes go, and where its vectors.
        self.placeholders = {
            kind: (config[f"discrete_{kind}_token_id"], config[f"{kind}_token_id"])
            for kind in ("audio", "image")
        }

        self.any_ratio = self._mask(self.ratios)
        self.one_ratio = {ratio: self._mask([token]) for token, ratio in self.ratios.items()}
        code = self._mask(self.codes)
        # The makers' description of a picture has this mark before the codes, and their encoder does not.
        self.first_code = code | self._mask(filter(None, [self._ids.get("<|vision_token|>")]))
        row = [*[code] * GRID, self._mask([self.row_end])]
        self.grid = [*row * GRID, self._mask([self.grid_end]), self._mask([self.picture_end])]
        never = [self.units.stop, *(token for pair in self.placeholders.values() for token in pair)]
        self.outside_a_picture = ~(code | self._mask(never))
        self.without_pictures = self.outside_a_picture & ~self._mask([self.picture_start])

    def named(self, name: str) -> int:
        if (token := self._ids.get(f"<|{name}|>")) is None:
            raise SetupError(f"The checkpoint's tokenizer has no <|{name}|>. Download it again.")
        return token

    def picture(self, codes: list[int], ratio: str) -> list[int]:
        """As the thinker reads one."""
        tokens = [self.named(f"vision_ratio_{ratio}")]
        for start in range(0, len(codes), GRID):
            tokens += [*(self.codes[code] for code in codes[start : start + GRID]), self.row_end]
        return [*tokens, self.grid_end]

    def _mask(self, tokens: Iterable[int]) -> Tensor:
        mask = torch.zeros(self._size, dtype=torch.bool)
        mask[list(tokens)] = True
        return mask.to(self._device)
