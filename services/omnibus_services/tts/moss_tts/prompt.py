"""Builds the prompt, which is a user turn that fills in a form."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.tts.frame_inputs import Position, to_columns
from omnibus_services.tts.moss_tts.network import MossDelayNetwork, MossNetwork
from omnibus_services.tts.sampling_params import SpeechSamplingParams

_FIELDS = ("Instruction", "Tokens", "Quality", "Sound Event", "Ambient Sound", "Language")
_Piece = str | int | Position  # An integer is a special token.


class Prompter:
    def __init__(
        self, network: MossNetwork, config: Mapping[str, Any], encode: Callable[[str], list[int]]
    ) -> None:
        """`config` has the ids of the special tokens. `encode` must give none for a caller's text."""
        self._network, self._config, self._encode = network, config, encode
        self._delays = isinstance(network, MossDelayNetwork)

    def utterance(
        self,
        text: str,
        fields: Mapping[str, object],
        params: SpeechSamplingParams,
        limit: int,
        references: Sequence[NDArray[Any]] = (),
        earlier_frames: NDArray[Any] | None = None,
    ) -> Utterance:
        """With `earlier_frames`, which speak the start of the text, a delay pattern continues them."""
        network = self._network
        im_start, im_end, start = map(self._special, ("im_start", "im_end", "audio_start"))
        form = dict.fromkeys(_FIELDS) | dict(fields)
        pieces: list[_Piece] = [im_start, "user\n", "<user_inst>\n- Reference(s):\n"]
        pieces += self._references(references) or ["None"]
        pieces += ["".join(f"\n- {name}:\n{value or None}" for name, value in form.items()) + "\n- Text:\n"]
        pieces += [text, "\n</user_inst>", im_end, "\n", im_start, "assistant\n", start]
        if earlier_frames is not None:
            pieces += self._audio(network.gen_token, earlier_frames)[: len(earlier_frames)]
        *prompt, (first_token, _) = positions = self._positions(pieces)
        stop_params = SpeechSamplingParams(
            temperature=network.stop_temperature if params.temperature else 0, top_k=0, top_p=1
        )
        steps: dict[str, list[Any]] = {
            "tokens": [first_token, network.gen_token],
            "stop_params": [stop_params.as_row()],
            "params": [params.as_row()],
        }
        if self._delays:
            steps["earlier_steps"] = [0 if earlier_frames is None else len(earlier_frames)]
        history = network.history_of(np.array([row for _, row in positions]))
        columns = to_columns(prompt, "tokens", "rows")
        return Utterance(columns, prompt, steps, limit, history, frames_of=network.frames_of)

    def _references(self, references: Sequence[NDArray[Any]]) -> list[_Piece]:
        start, slot, end = map(self._special, ("audio_start", "audio_user_slot", "audio_end"))
        pieces: list[_Piece] = []
        for speaker, frames in enumerate(references, 1):
            pieces += ["\n"] * (speaker > 1) + [f"[S{speaker}]:\n"] * self._delays
            pieces += [start, *self._audio(slot, frames), end]
        return pieces

    def _audio(self, token: int, frames: NDArray[Any]) -> list[Position]:
        return [(token, tuple(row)) for row in self._network.rows_of(frames).astype(int).tolist()]

    def _special(self, name: str) -> int:
        return int(self._config[f"{name}_token_id"])

    def _positions(self, pieces: Sequence[_Piece]) -> list[Position]:
        """A model with a local transformer was trained with each piece of text tokenized separately."""
        items: list[Any] = []
        for is_text, group in groupby(pieces, lambda piece: isinstance(piece, str)):
            run: list[Any] = list(group)
            if is_text:
                texts = ["".join(run)] if self._delays else run
                run = [token for text in texts for token in self._encode(text)]
            items += run
        silence = (self._network.pad_code,) * self._network.num_codebooks
        return [(item, silence) if isinstance(item, int) else item for item in items]
