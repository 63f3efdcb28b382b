"""Chooses the next token of many sequences at once, each by its own settings and seed."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.pool import pool
from omnibus_services.engine.loading.device import Placement

# Below this, dividing by the temperature overflows, and the choice is the likeliest token anyway.
_COLDEST = 1e-4


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0  # 0 or less: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: secrets.randbits(63))

    def row(self, step: int) -> list[float]:
        """For `Sampler`. The chance follows from the seed and the step, whatever else is in the batch."""
        chance = (
            int.from_bytes(hashlib.blake2b(f"{self.seed} {step}".encode(), digest_size=3).digest()) / 2**24
        )
        penalties = (self.frequency_penalty, self.presence_penalty, self.repetition_penalty)
        return [self.temperature, self.top_k, self.top_p, self.min_p, *penalties, chance]


class Sampler:
    """What a sequence's past adds to its settings is kept by slot."""

    SETTINGS = 8  # in a row of `Sampling`

    def __init__(self, placement: Placement, slots: int = 0, vocabulary: int = 1) -> None:
        """One that only draws needs no slots."""
        shape = (slots + 1, vocabulary)
        self._bias = pool(placement, *shape, dtype=torch.float32)
        self._written = pool(placement, *shape, dtype=torch.float32)  # how often each token was chosen
        self._prompted = pool(placement, *shape, dtype=torch.bool)
        self._barred = pool(placement, *shape, dtype=torch.bool)
        self._steered = pool(placement, slots + 1, dtype=torch.bool)  # by a bias or a mask
        self._looks = placement.looks  # so that the work that no row asks for is left out

    def begin(self, slot: int, sampling: Sampling, prompt: Sequence[int] = ()) -> None:
        for history in (self._bias, self._written, self._prompted, self._barred):
            history[slot] = 0
        self._bias[slot, list(sampling.logit_bias)] = self._bias.new_tensor(
            list(sampling.logit_bias.values())
        )
        self._prompted[slot, list(prompt)] = True
        self._steered[slot] = bool(sampling.logit_bias)

    def restrict(self, slot: int, allowed: Tensor | None) -> None:
        """From now on, only the tokens for which `allowed` is true. None allows all again."""
        self._barred[slot] = False if allowed is None else ~allowed
        self._steered[slot] = True

    def __call__(self, logits: Tensor, slots: Tensor, settings: Tensor) -> Tensor:
        frequency, presence, repetition = settings[:, 4:7, None].unbind(1)
        logits = logits.float()
        if self._needed((frequency != 0) | (presence != 0) | (repetition != 1)):
            written = self._written[slots]
            penalised = torch.where(logits > 0, logits / repetition, logits * repetition)
            logits = torch.where((written > 0) | self._prompted[slots], penalised, logits)
            logits = logits - frequency * written - presence * (written > 0)
        if self._needed(self._steered[slots]):
            logits = logits + self._bias.index_select(0, slots)
            logits.masked_fill_(self._barred.index_select(0, slots), -torch.inf)
        tokens = self.draw(logits, settings)
        self._written[slots, tokens] += 1
        return tokens

    def draw(self, logits: Tensor, settings: Tensor) -> Tensor:
        """With no regard to the past, and no trace in it."""
        temperature, top_k, top_p, min_p, *_, chance = settings[..., None].unbind(1)
        logits = logits.float()
        best, tokens = logits.max(-1, keepdim=True)
        if self._needed(temperature >= _COLDEST):
            odds = ((logits - best) / temperature.clamp(min=_COLDEST)).exp_()  # the likeliest token has 1
            least = min_p
            if self._needed((top_k > 0) | (top_p < 1)):
                least = torch.maximum(least, _least_odds(odds, top_k, top_p))
            running = odds.masked_fill_(odds < least, 0).cumsum(-1)
            drawn = torch.searchsorted(running, chance * running[:, -1:], right=True)
            tokens = torch.where(temperature >= _COLDEST, drawn.clamp(max=logits.shape[-1] - 1), tokens)
        return tokens[:, 0]

    def draw_unworn(
        self, logits: Tensor, settings: Tensor, recent: Tensor, most_repeats: Tensor, another: bool = False
    ) -> Tensor:
        """A token for each of [rows, books]. One that has come `most_repeats` times lately is drawn again.

        `recent` is [rows, steps, books], and `settings` is [rows, the two draws, books, ...]. The second draw
        may give the same token, unless it is to be `another`.
        """

        def drawn(turn: int, logits: Tensor) -> Tensor:
            return self.draw(logits.flatten(0, 1), settings[:, turn].flatten(0, 1)).view(len(logits), -1)

        tokens = drawn(0, logits)
        worn = (recent == tokens[:, None]).sum(1) >= most_repeats[:, None]
        if not self._needed(worn):
            return tokens
        return torch.where(
            worn, drawn(1, logits.scatter(2, tokens[..., None], -torch.inf) if another else logits), tokens
        )

    def _needed(self, by_row: Tensor) -> bool:
        return not self._looks or bool(by_row.any())


def _least_odds(odds: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Those of the last token that is among the first `top_k`, and of them within the first `top_p`."""
    ordered = odds.sort(descending=True).values
    ranks = torch.arange(odds.shape[-1], device=odds.device)
    ordered = ordered.masked_fill_((ranks >= top_k) & (top_k > 0), 0)
    running = ordered.cumsum(-1)
    last = torch.searchsorted(running, top_p * running[:, -1:]).clamp(max=odds.shape[-1] - 1)
    return ordered.gather(-1, last) * ((top_k > 0) | (top_p < 1))
