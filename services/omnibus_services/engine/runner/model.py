"""Defines what the engine needs from an autoregressive model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from omnibus_services.engine.kvcache.layout import CacheShape

# A decode step returns one of these finish flags with each output.
MORE_FRAMES, LAST_FRAME, NO_FRAME = 0, 1, 2


class StepOutput(NamedTuple):
    values: Tensor  # [rows, width]: a token, a frame's codes or its latents.
    hidden: Tensor  # The engine looks for an overflow in this last hidden state, since sampling hides one.
    finish_flag: Tensor | int = MORE_FRAMES  # [rows]


class AutoregressiveModel(Protocol):
    """`read` is the prefill and `step` is the decode step. Each takes the attention backend, then its inputs.

    Both are captured as CUDA graphs, so neither may copy to or from the host.
    """

    cache_shape: CacheShape
    # This has one position of each input of `read`, by name. `read` gets them as [rows, tokens, ...].
    prefill_padding: Mapping[str, Tensor]
    # This has the value of each input of `step` in a padding row, by name. The engine itself fills in `step`,
    # which counts from 0, and the noise, `uniform` and `normal`, if they are named here.
    decode_padding: Mapping[str, Any]
    # `step` also gets its sequence's latest outputs as `history`, which is float32 [rows, *history_shape].
    history_shape: tuple[int, int]
    # If true, a sequence may have a twin, whose row directly follows its own in every step.
    has_twins: bool = False

    @property
    def read(self) -> Callable[..., Tensor]: ...

    @property
    def step(self) -> Callable[..., StepOutput]: ...

    def begin(self, slot: int) -> None:
        """Reset any state that the slot's last sequence left outside the engine."""
        return

    def record(self, slots: Tensor, values: Tensor) -> None:
        """Update that state with a step's outputs. `step` must not, since a step that fails is run again."""
        return
