"""Builds the talker's prompts, in which each position holds a text token and a codec frame."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from omnibus_services.engine.loading.tokenizer import unwrap_tokenizer
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.tts.frame_inputs import Position, to_columns, true_from_step
from omnibus_services.tts.qwen3_tts.reference_encoder import Qwen3Reference
from omnibus_services.tts.qwen3_tts.talker import Talker

_MIN_FRAMES = 2
# The model sometimes never stops. These limits allow nearly a second for each token, and 15 s for any text.
_FRAMES_PER_TOKEN, _MIN_FRAME_LIMIT = 12, 192


class ExtraParams(BaseModel, allow_inf_nan=False):
    """The fields are named as in `generation_config.json`. The subtalker is the code predictor."""

    do_sample: bool = True
    temperature: float = Field(default=0.9, ge=0, le=2)
    top_k: int = Field(default=50, ge=-1, le=2**20)
    top_p: float = Field(default=1.0, gt=0, le=1)
    repetition_penalty: float = Field(default=1.05, ge=0.1, le=10)
    subtalker_dosample: bool = True
    subtalker_temperature: float = Field(default=0.9, ge=0, le=2)
    subtalker_top_k: int = Field(default=50, ge=-1, le=2**20)
    subtalker_top_p: float = Field(default=1.0, gt=0, le=1)

    def talker_row(self) -> NDArray[np.float32]:
        temperature = self.temperature * self.do_sample
        return SamplingParams(
            temperature, self.top_k, self.top_p, repetition_penalty=self.repetition_penalty
        ).as_row()

    def predictor_row(self) -> NDArray[np.float32]:
        temperature = self.subtalker_temperature * self.subtalker_dosample
        return SamplingParams(temperature, self.subtalker_top_k, self.subtalker_top_p).as_row()


class PromptBuilder:
    def __init__(self, config: dict[str, Any], tokenizer: Any, talker: Talker) -> None:
        self._talker = talker
        self._tokenizer = unwrap_tokenizer(tokenizer)
        self._tokenizer.encode_special_tokens = True  # A caller's "<|im_end|>" is plain text.
        self._im_start, self._im_end = config["im_start_token_id"], config["im_end_token_id"]
        self._bos, self._eos, self._pad = (config[f"tts_{name}_token_id"] for name in ("bos", "eos", "pad"))
        tags = ("bos", "pad", "think", "nothink", "think_bos", "think_eos")
        self._tags = {tag: self._control_frame(config["talker_config"][f"codec_{tag}_id"]) for tag in tags}
        self._pad_frame = (talker.pad_row,) * talker.num_codebooks

    def prefix(
        self, instructions: str | None, language: int | None, speaker: int | Qwen3Reference
    ) -> list[Position]:
        """Build the positions before the text. The speaker, if there is one, is the second to last."""
        tokens = [self._im_start, *self._tokenize("assistant\n")]
        if instructions:
            tokens[:0] = [
                self._im_start,
                *self._tokenize(f"user\n{instructions}"),
                self._im_end,
                *self._tokenize("\n"),
            ]
        tags = self._tags
        if language is None:
            codes = [tags["nothink"], tags["think_bos"], tags["think_eos"]]
        else:
            codes = [tags["think"], tags["think_bos"], self._control_frame(language), tags["think_eos"]]
        if isinstance(speaker, int):
            codes.append(self._control_frame(speaker))
        elif speaker.xvector is not None:
            codes.append(self._pad_frame)
        return [
            *((token, self._pad_frame) for token in tokens),
            *((self._pad, c) for c in codes),
            (self._bos, tags["pad"]),
        ]

    def utterance(
        self,
        prefix: list[Position],
        text: str,
        reference: Qwen3Reference,
        transcript: str,
        whole_text_first: bool,
        params: ExtraParams,
    ) -> Utterance:
        talker, text_tokens = self._talker, self._tokenize(text)
        tokens, codes = [*text_tokens, self._eos], [self._tags["bos"]]
        if reference.frames is not None:
            tokens[:0] = self._tokenize(transcript)
            codes += map(tuple, talker.rows_of(reference.frames).tolist())
        if whole_text_first:
            codes[:0] = [self._tags["pad"]] * len(tokens)
        # Text tokens beyond the codes are fed one in each decode step.
        tokens, trailing_tokens = tokens[: len(codes)], tokens[len(codes) :]
        tokens += [self._pad] * (len(codes) - len(tokens))
        positions = [*prefix, *zip(tokens, codes, strict=True)]
        last_token, last_rows = positions.pop()
        steps: dict[str, list[Any]] = {
            "tokens": [last_token, *trailing_tokens, self._pad],
            "params": [params.talker_row()],
            "predictor_params": [params.predictor_row()],
            "may_end": true_from_step(_MIN_FRAMES),
        }
        keys: list[Any] = list(positions)
        speaker = torch.zeros(len(positions), talker.width)
        if reference.xvector is not None:
            speaker[len(prefix) - 2] = torch.from_numpy(reference.xvector)
            keys[len(prefix) - 2] = reference.xvector.tobytes()
        prompt = to_columns(positions, "tokens", "rows") | {"speaker": speaker}
        return Utterance(
            prompt,
            keys,
            steps,
            max(_MIN_FRAME_LIMIT, _FRAMES_PER_TOKEN * len(text_tokens)),
            talker.frame_of(last_rows),
            reference.codec_state,
        )

    def _tokenize(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens

    def _control_frame(self, code: int) -> tuple[int, ...]:
        return (code, *[self._talker.pad_row] * (self._talker.num_codebooks - 1))
