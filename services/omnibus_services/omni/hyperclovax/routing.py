"""Sorts a reply's tokens into text, speech and pictures, and keeps each picture well formed."""

import json
import re
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from omnibus import ChatRequest, Codes, Text
from omnibus_services.omni.hyperclovax.aspect_ratios import nearest_ratio
from omnibus_services.omni.hyperclovax.prompt import PAINT
from omnibus_services.omni.hyperclovax.vocabulary import Vocabulary
from omnibus_services.thinker.chat_model import Router
from omnibus_services.thinker.output_parser import CALL, THINK, OutputParser, tool_call

HEARD, SPEAKER = "<user_transcript>", "<speaker_info>"
_DROPPED = [
    f"<{slash}{tag}>"
    for tag in ("assistant_transcript", "audio_decoder_call", "discrete_audio")
    for slash in ("", "/")
]
_ARGUMENT = re.compile("<arg_key>(.*?)</arg_key>\\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_MALE_VOICE = "mhwj"


class TagReader(OutputParser):
    """A caller's `stop` counts in the shown text alone, or a line break between tags would end the speech."""

    def __init__(self, request: ChatRequest, inside: str | None) -> None:
        opens, read_call = [THINK, CALL, HEARD, SPEAKER], partial(_read_call, request)
        super().__init__((), opens, inside, not request.parallel_tool_calls, _DROPPED, read_call)
        self._shown = OutputParser(request.stop, (), None, one_call=False)

    def read(self, written: str, last: bool = False, cut: bool = False) -> Text:
        frame = super().read(written, last, cut)
        frame.text = self._shown.read(frame.text, last=self.done).text
        self.done, self.stopped = self._shown.done, self._shown.stopped
        return frame


class TokenRouter(Router):
    skips_special_tokens = False  # a tag may be one

    def __init__(
        self, vocabulary: Vocabulary, request: ChatRequest, reader: OutputParser, sample: bytes | None
    ) -> None:
        """`sample` is the caller's latest recording, if it will do to clone."""
        self._vocabulary = vocabulary
        self._outputs = request.modalities or ["text"]
        self._free = vocabulary.outside_a_picture if "image" in self._outputs else vocabulary.without_pictures
        self.allowed = self._free
        self._described = ""  # the speaker, who stays until the model describes another
        self._sides = request.sides
        self._prefill_runner = reader
        self._sample = sample
        self._speaking = False
        self._to_come: list[Tensor] = []  # a mask for each token of the picture that is not yet written
        self._picture = Codes(stage="image-decoder", codes=[])

    def is_text(self, token: int) -> bool:
        vocabulary = self._vocabulary
        return not (token in vocabulary.marks or token in vocabulary.units or token in vocabulary.codes)

    def route(self, token: int) -> list[Codes]:
        if self._to_come:
            return self._paint(token)
        if token in self._vocabulary.units:
            fields, self._speaking = {} if self._speaking else self._speaker(), True
            return self._speech([token - self._vocabulary.units.start], fields)
        if token == self._vocabulary.picture_start:
            self.begin_picture()
        return self.finish()

    def finish(self) -> list[Codes]:
        was_speaking, self._speaking = self._speaking, False
        return self._speech([], {}, last=True) if was_speaking else []

    def begin_picture(self) -> None:
        vocabulary = self._vocabulary
        ratio = vocabulary.one_ratio[nearest_ratio(*self._sides)] if self._sides else vocabulary.any_ratio
        self._picture = Codes(stage="image-decoder", codes=[], last=True)
        self._expect([ratio, vocabulary.first_code, *vocabulary.grid[1:]])

    def _paint(self, token: int) -> list[Codes]:
        vocabulary = self._vocabulary
        if token in vocabulary.ratios:
            self._picture.fields = {"ratio": vocabulary.ratios[token]}
        elif token in vocabulary.codes:
            self._picture.codes.append(token - vocabulary.codes.start)
        opened = self.allowed is vocabulary.first_code and token not in vocabulary.codes
        self._expect(vocabulary.grid if opened else self._to_come[1:])
        if self._to_come:
            return []
        self.done = self._outputs == ["image"]
        return [self._picture]

    def _expect(self, masks: list[Tensor]) -> None:
        self._to_come, self.needs = masks, max(len(masks), 1)
        self.allowed = masks[0] if masks else self._free

    def _speech(self, units: list[int], fields: dict[str, Any], last: bool = False) -> list[Codes]:
        frame = Codes(stage="audio-decoder", codes=units, fields=fields, last=last)
        return [frame] if "audio" in self._outputs else []

    def _speaker(self) -> dict[str, Any]:
        """The model spells this in many ways, and not always as JSON."""
        self._described = described = self._prefill_runner.noted.pop(SPEAKER, self._described).lower()
        if self._sample and re.search(r"is_ref_audio\W*(true|1)", described):
            return {"ref_audio": self._sample}
        return {"voice": _MALE_VOICE} if re.search(r"gender\W*(m|남)", described) else {}


def _read_call(request: ChatRequest, written: str) -> dict[str, Any] | None:
    """None for a picture's call, which is the model's own affair."""
    name, arguments = written.partition("<")[0].strip(), {}
    if name in ("", PAINT) or request.tool_choice == "none":
        return None
    functions = {tool["function"]["name"]: tool["function"] for tool in request.tools}
    for key, value in _ARGUMENT.findall(written):
        arguments[key] = value
        if not _is_string(functions.get(name, {}), key):  # only a string is written bare
            with suppress(ValueError):
                arguments[key] = json.loads(value)
    return tool_call(name, arguments)


def _is_string(function: dict[str, Any], key: str) -> bool:
    with suppress(KeyError, TypeError):
        return "string" in function["parameters"]["properties"][key]["type"]
    return False
