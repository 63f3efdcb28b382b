"""Prepares the inputs of decode steps, noise included, so that a step costs the host little for each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from omnibus_services.engine.runner.sequence import SequenceState
from omnibus_services.engine.runner.transfer import InputLayout

_BLOCK = 32  # A sequence's inputs are prepared for this many steps at a time.
_ENGINES_OWN = {"slot", "position", "step", "uniform", "normal"}


class StepInputs:
    """No input depends on an earlier step's output, which is what lets a step start before that is read.

    A sequence's noise comes from its own generator in the order of its steps, so no batch affects it.
    """

    def __init__(self, padding: Mapping[str, Any], num_slots: int) -> None:
        self.layout = InputLayout({"slot": num_slots, "position": -1, **padding})
        self._shapes = {name: np.shape(value) for name, value in padding.items()}
        self._table = self.layout.records(num_slots * _BLOCK)
        self._filled_until = [0] * num_slots

    def begin(self, sequence: SequenceState) -> None:
        if (given := sequence.inputs.steps.keys()) != (expected := self._shapes.keys() - _ENGINES_OWN):
            raise TypeError(f"The step takes the inputs {sorted(expected)}, not {sorted(given)}.")
        self._filled_until[sequence.slot] = len(sequence.inputs.keys)
        if skipped := sequence.inputs.first_step:
            self._draw_noise(sequence.generator, skipped)

    def next_records(self, sequences: Sequence[SequenceState]) -> NDArray[np.void]:
        """Return the inputs of each sequence's next step."""
        rows, filled_until = [], self._filled_until
        for sequence in sequences:
            if sequence.length == filled_until[sequence.slot]:
                self._fill(sequence)
            rows.append((sequence.slot + 1) * _BLOCK + sequence.length - filled_until[sequence.slot])
        return self._table.take(rows)

    def _fill(self, sequence: SequenceState) -> None:
        slot, first = sequence.slot, sequence.length - len(sequence.inputs.keys)
        block = self._table[slot * _BLOCK :][:_BLOCK]
        block["slot"], block["position"] = slot, np.arange(_BLOCK) + sequence.length
        if "step" in self._shapes:
            block["step"] = np.arange(_BLOCK) + first
        for name, values in sequence.inputs.steps.items():
            if first < len(values) - 1 + _BLOCK:  # Later blocks would only repeat the last value.
                block[name] = values[-1]
            if early := values[first : first + _BLOCK]:
                block[name][: len(early)] = early
        for name, noise in self._draw_noise(sequence.generator, _BLOCK).items():
            block[name] = noise.numpy()
        self._filled_until[slot] += _BLOCK

    def _draw_noise(self, generator: torch.Generator, steps: int) -> dict[str, torch.Tensor]:
        noise = {}
        if (shape := self._shapes.get("uniform")) is not None:
            noise["uniform"] = torch.rand(steps, *shape, generator=generator)
        if (shape := self._shapes.get("normal")) is not None:
            # One larger draw would give other numbers than the reference implementations get for a seed.
            noise["normal"] = torch.stack([torch.randn(shape, generator=generator) for _ in range(steps)])
        return noise
