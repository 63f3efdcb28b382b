"""Lays a text out for the talker, which reads a word and a frame at each position."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from omnibus_services.engine.codec.streaming import CodecFrame
from omnibus_services.engine.loading.tokenizer import unwrap_tokenizer
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.tts.frame_inputs import Position, to_columns
from omnibus_services.tts.qwen3_tts.reference_encoder import Reference
from omnibus_services.tts.qwen3_tts.talker import Talker

_FEWEST_FRAMES = 2
# The model now and then never ends. These allow nearly a second for each token, and 15 s for any text.
_FRAMES_A_TOKEN, _LOWEST_LIMIT = 12, 192


class Settings(BaseModel, allow_inf_nan=False):
    """As `generation_config.json` names them. The subtalker is the code predictor."""

    do_sample: bool = True
    temperature: float = Field(default=0.9, ge=0, le=2)
    top_k: int = Field(default=50, ge=-1, le=2**20)
    top_p: float = Field(default=1.0, gt=0, le=1)
    repetition_penalty: float = Field(default=1.05, ge=0.1, le=10)
    subtalker_dosample: bool = True
    subtalker_temperature: float = Field(default=0.9, ge=0, le=2)
    subtalker_top_k: int = Field(default=50, ge=-1, le=2**20)
    subtalker_top_p: float = Field(default=1.0, gt=0, le=1)

    def rows(self, num_codebooks: int) -> NDArray[np.float32]:
        first = SamplingParams(
            self.temperature * self.do_sample,
            self.top_k,
            self.top_p,
            repetition_penalty=self.repetition_penalty,
        )
        rest = SamplingParams(
            self.subtalker_temperature * self.subtalker_dosample, self.subtalker_top_k, self.subtalker_top_p
        )
        return np.array([first.as_row(0), *[rest.as_row(0)] * (num_codebooks - 1)], np.float32)


class Prompts:
    def __init__(self, config: dict[str, Any], tokenizer: Any, talker: Talker) -> None:
        self._talker = talker
        self._tokenizer = unwrap_tokenizer(tokenizer)
        self._tokenizer.encode_special_tokens = True  # a caller's "<|im_end|>" is text
        self._open, self._close = config["im_start_token_id"], config["im_end_token_id"]
        self._bos, self._eos, self._pad = (config[f"tts_{name}_token_id"] for name in ("bos", "eos", "pad"))
        tags = ("bos", "pad", "think", "nothink", "think_bos", "think_eos")
        self._tags = {tag: self._code(config["talker_config"][f"codec_{tag}_id"]) for tag in tags}
        self._no_code = (talker.blank_row,) * talker.num_codebooks

    def opening(
        self, instructions: str | None, language: int | None, speaker: int | Reference
    ) -> list[Position]:
        """The speaker, if there is one, is the last position but one."""
        words = [self._open, *self._words("assistant\n")]
        if instructions:
            words[:0] = [self._open, *self._words(f"user\n{instructions}"), self._close, *self._words("\n")]
        tags = self._tags
        if language is None:
            codes = [tags["nothink"], tags["think_bos"], tags["think_eos"]]
        else:
            codes = [tags["think"], tags["think_bos"], self._code(language), tags["think_eos"]]
        if isinstance(speaker, int):
            codes.append(self._code(speaker))
        elif speaker.vector is not None:
            codes.append(self._no_code)
        return [
            *((word, self._no_code) for word in words),
            *((self._pad, c) for c in codes),
            (self._bos, tags["pad"]),
        ]

    def utterance(
        self,
        opening: list[Position],
        text: str,
        reference: Reference,
        transcript: str,
        whole_text_first: bool,
        settings: Settings,
        generator: torch.Generator,
    ) -> Utterance:
        talker, spoken = self._talker, self._words(text)
        words, codes = [*spoken, self._eos], [self._tags["bos"]]
        if reference.frames is not None:
            words[:0] = self._words(transcript)
            codes += map(tuple, talker.rows_of(reference.frames).tolist())
        if whole_text_first:
            codes[:0] = [self._tags["pad"]] * len(words)
        # Words that outlast the codes are read as the frames are made.
        words, later_words = words[: len(codes)], words[len(codes) :]
        words += [self._pad] * (len(codes) - len(words))
        positions = [*opening, *zip(words, codes, strict=True)]
        last = positions.pop()
        rows = settings.rows(talker.num_codebooks)

        def feed(frames: list[CodecFrame]) -> tuple[NDArray[Any], ...]:
            word, frame = last
            if frames:
                word = later_words[len(frames) - 1] if len(frames) <= len(later_words) else self._pad
            rows[:, -1] = torch.rand(len(rows), generator=generator).numpy()
            latest = talker.rows_of(frames[-1]) if frames else np.array(frame)
            return np.array(word), latest, rows, np.array(len(frames) >= _FEWEST_FRAMES)

        keys: list[Any] = list(positions)
        speaker = torch.zeros(len(positions), talker.width)
        if reference.vector is not None:
            speaker[len(opening) - 2] = torch.from_numpy(reference.vector)
            keys[len(opening) - 2] = reference.vector.tobytes()
        prompt = [*to_columns(positions), speaker]
        return Utterance(
            prompt, keys, feed, max(_LOWEST_LIMIT, _FRAMES_A_TOKEN * len(spoken)), reference.codec_state
        )

    def _words(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens

    def _code(self, code: int) -> tuple[int, ...]:
        return (code, *[self._talker.blank_row] * (self._talker.num_codebooks - 1))
