"""Routes a reply's tokens to text, speech or images, and constrains each image to be well formed."""

import json
import re
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from omnibus import ChatRequest, Codes, Text
from omnibus_services.omni.hyperclovax.aspect_ratios import nearest_ratio
from omnibus_services.omni.hyperclovax.prompt import IMAGE_TOOL_NAME
from omnibus_services.omni.hyperclovax.vocabulary import OmniVocabulary
from omnibus_services.thinker.output_parser import THINK_TAG, TOOL_CALL_TAG, OutputParser, tool_call
from omnibus_services.thinker.token_router import TokenRouter

TRANSCRIPT_TAG, SPEAKER_TAG = "<user_transcript>", "<speaker_info>"
_DROPPED_TAGS = [
    f"<{slash}{tag}>"
    for tag in ("assistant_transcript", "audio_decoder_call", "discrete_audio")
    for slash in ("", "/")
]
_ARGUMENT = re.compile("<arg_key>([^<]*)</arg_key>\\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_VALUE_END = "</arg_value>"
_MALE_VOICE = "mhwj"


class OmniOutputParser(OutputParser):
    """Parses the model's tags.

    A caller's `stop` applies only to the visible text, or a line break between tags would end the speech.
    """

    def __init__(self, request: ChatRequest, open_tag: str | None) -> None:
        tags, parse_tool_call = (
            [THINK_TAG, TOOL_CALL_TAG, TRANSCRIPT_TAG, SPEAKER_TAG],
            partial(_parse_tool_call, request),
        )
        super().__init__((), tags, open_tag, not request.parallel_tool_calls, _DROPPED_TAGS, parse_tool_call)
        self._stop_parser = OutputParser(request.stop, (), None, single_tool_call=False)

    def feed(self, text: str, last: bool = False, truncated: bool = False) -> Text:
        frame = super().feed(text, last, truncated)
        frame.text = self._stop_parser.feed(frame.text, last=self.done).text
        self.done, self.stopped = self._stop_parser.done, self._stop_parser.stopped
        return frame


class OmniTokenRouter(TokenRouter):
    skips_special_tokens = False  # A tag may be a special token.

    def __init__(
        self, vocabulary: OmniVocabulary, request: ChatRequest, parser: OutputParser, ref_audio: bytes | None
    ) -> None:
        """`ref_audio` is the caller's latest recording, if it is usable for cloning."""
        self._vocabulary = vocabulary
        self._modalities = request.modalities or ["text"]
        self._default_mask = (
            vocabulary.outside_image_mask if "image" in self._modalities else vocabulary.no_image_mask
        )
        self.allowed_tokens = self._default_mask
        self._speaker_info = ""  # The speaker stays the same until the model describes another.
        self._sides = request.dimensions
        self._parser = parser
        self._ref_audio = ref_audio
        self._speaking = False
        # This holds a mask for each remaining token of the current image.
        self._pending_masks: list[Tensor] = []
        self._image = Codes(stage="image-decoder", codes=[])

    def is_text(self, token: int) -> bool:
        vocabulary = self._vocabulary
        return not (
            token in vocabulary.control_tokens
            or token in vocabulary.audio_units
            or token in vocabulary.image_codes
        )

    def route(self, token: int) -> list[Codes]:
        if self._pending_masks:
            return self._route_image_token(token)
        if token in self._vocabulary.audio_units:
            fields, self._speaking = {} if self._speaking else self._voice_fields(), True
            return self._speech_frames([token - self._vocabulary.audio_units.start], fields)
        if token == self._vocabulary.image_start:
            self.begin_image()
        return self.finish()

    def finish(self) -> list[Codes]:
        was_speaking, self._speaking = self._speaking, False
        return self._speech_frames([], {}, last=True) if was_speaking else []

    def begin_image(self) -> None:
        vocabulary = self._vocabulary
        ratio = (
            vocabulary.ratio_masks[nearest_ratio(*self._sides)] if self._sides else vocabulary.any_ratio_mask
        )
        self._image = Codes(stage="image-decoder", codes=[], last=True)
        self._set_masks([ratio, vocabulary.first_code_mask, *vocabulary.grid_masks[1:]])

    def _route_image_token(self, token: int) -> list[Codes]:
        vocabulary = self._vocabulary
        if token in vocabulary.ratios:
            self._image.fields = {"ratio": vocabulary.ratios[token]}
        elif token in vocabulary.image_codes:
            self._image.codes.append(token - vocabulary.image_codes.start)
        is_opening_marker = (
            self.allowed_tokens is vocabulary.first_code_mask and token not in vocabulary.image_codes
        )
        self._set_masks(vocabulary.grid_masks if is_opening_marker else self._pending_masks[1:])
        if self._pending_masks:
            return []
        self.done = self._modalities == ["image"]
        return [self._image]

    def _set_masks(self, masks: list[Tensor]) -> None:
        self._pending_masks, self.tokens_needed = masks, max(len(masks), 1)
        self.allowed_tokens = masks[0] if masks else self._default_mask

    def _speech_frames(self, units: list[int], fields: dict[str, Any], last: bool = False) -> list[Codes]:
        frame = Codes(stage="audio-decoder", codes=units, fields=fields, last=last)
        return [frame] if "audio" in self._modalities else []

    def _voice_fields(self) -> dict[str, Any]:
        """Choose the voice from the model's description, which has many spellings and is not always JSON."""
        speaker_info = self._parser.tag_contents.pop(SPEAKER_TAG, self._speaker_info).lower()
        self._speaker_info = speaker_info
        if self._ref_audio and re.search(r"is_ref_audio\W*(true|1)", speaker_info):
            return {"ref_audio": self._ref_audio}
        return {"voice": _MALE_VOICE} if re.search(r"gender\W*(m|남)", speaker_info) else {}


def _parse_tool_call(request: ChatRequest, text: str) -> dict[str, Any] | None:
    """Parse a tool call. Return None for the built-in image tool, which the caller never sees."""
    name, arguments = text.partition("<")[0].strip(), {}
    if name in ("", IMAGE_TOOL_NAME) or request.tool_choice == "none":
        return None
    functions = {tool["function"]["name"]: tool["function"] for tool in request.tools}
    # Past the last closing tag, each opening tag would start a search to the end of the text.
    for key, value in _ARGUMENT.findall(text, 0, text.rfind(_VALUE_END) + len(_VALUE_END)):
        arguments[key] = value
        # Every value but a string is written as JSON.
        if not _is_string(functions.get(name, {}), key):
            with suppress(ValueError):
                arguments[key] = json.loads(value)
    return tool_call(name, arguments)


def _is_string(function: dict[str, Any], key: str) -> bool:
    with suppress(KeyError, TypeError):
        return "string" in function["parameters"]["properties"][key]["type"]
    return False
