"""Implements the thinker: a Llama that takes audio and images as input, and generates their codes among its
text.
"""

import hashlib
import io
import json
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import soundfile
import transformers
from cachetools import LRUCache
from torch import Tensor

from omnibus import ChatRequest, OmnibusError, Text
from omnibus.encoders import Samples
from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.requests.chat import AudioPart, ImagePart, TextPart
from omnibus_services.engine.loading.weights import Weights, silence_logging
from omnibus_services.engine.runner.llm_engine import MediaEmbeddings, Prompt
from omnibus_services.media.audio_io import decode_mono
from omnibus_services.media.image_io import read_image
from omnibus_services.media.reference_audio import MAX_SECONDS, check_reference_audio
from omnibus_services.omni.hyperclovax.audio_encoder import (
    MIN_SAMPLES,
    SAMPLE_RATE,
    TOKENS_PER_SECOND,
    AudioEncoder,
)
from omnibus_services.omni.hyperclovax.files import Options, fetch
from omnibus_services.omni.hyperclovax.prompt import (
    IMAGE_TOOL,
    IMAGE_TOOL_CALL,
    IMAGE_TOOL_NAME,
    add_modality_instructions,
)
from omnibus_services.omni.hyperclovax.routing import TRANSCRIPT_TAG, OmniOutputParser, OmniTokenRouter
from omnibus_services.omni.hyperclovax.vision_encoder import ImageInputs, VisionEncoder
from omnibus_services.omni.hyperclovax.vocabulary import OmniVocabulary
from omnibus_services.runtime.jobs import Call, Job
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.chat_engine import build_engine, open_weights
from omnibus_services.thinker.chat_model import ChatModel
from omnibus_services.thinker.output_parser import THINK_TAG, TOOL_CALL_TAG

_ENCODER_CACHE_SIZE = 32  # Each turn of a chat sends the earlier turns' media again.
_CLONING_RATE = 24_000


@dataclass(frozen=True)
class MediaInput:
    content: Samples | ImageInputs
    digest: bytes
    token_counts: tuple[int, int]  # The codes come first, then the embeddings.


class HyperClovaxThinker(ChatModel):
    # This is the reference implementation's default. Greedy images come out flat.
    default_temperature = 0.7
    control_token_pattern = r"<\|"

    def __init__(self, folder: Path, weights: Weights, options: Options) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.vocabulary = OmniVocabulary(config, tokenizer, weights.placement.device)
        self.audio_encoder = AudioEncoder(config, weights)
        self.vision_encoder = VisionEncoder(folder, config, weights)
        weights.skip("model.video_audio_compressor.")
        text_config = transformers.LlamaConfig(**config["text_config"])
        engine = build_engine(text_config, weights, options, "model.language_model.")
        super().__init__(folder, text_config, tokenizer, engine, options)
        self.eos_token_ids |= {tokenizer.get_vocab().get(f"<|{name}|>") for name in ("im_end", "endofturn")}
        self.capabilities["omni"] = True
        self._encoder_cache: LRUCache[bytes, tuple[list[int], Tensor]] = LRUCache(_ENCODER_CACHE_SIZE)

    def create_job(self, request: ChatRequest) -> Job:
        modalities = request.modalities or ["text"]
        if "image" not in modalities and any(
            tool["function"]["name"] == IMAGE_TOOL_NAME for tool in request.tools
        ):
            raise unsupported_field(
                "tools", f"Ask for `image` in `modalities`, which brings {IMAGE_TOOL_NAME} with it."
            )
        rendered = self.render(request)
        tokens, media = self.tokenize_prompt(rendered), self.load_media(request)
        if (length := len(tokens) + sum(sum(item.token_counts) - 2 for item in media)) >= self.engine.context:
            raise self.context_error(length)
        if modalities == ["image"]:
            if length + (needed := len(self.vocabulary.grid_masks) + 2) > self.engine.context:
                raise self.context_error(length)
            if (request.max_tokens or needed) < needed:
                raise invalid_field("max_tokens", f"An image alone takes {needed}. Raise it.")
        open_tag = (
            TOOL_CALL_TAG
            if modalities == ["image"]
            else THINK_TAG
            if rendered.rstrip().endswith(THINK_TAG)
            else None
        )
        may_clone = "audio" in modalities and request.chosen_voice in (None, "default")
        ref_audio = _reference_audio(request) if may_clone else None
        return self._reply_with_media(request, tokens, media, open_tag, ref_audio)

    def render(self, request: ChatRequest) -> str:
        """Render the prompt. For an image alone, start the tool call, since the model may omit it."""
        modalities = request.modalities or ["text"]
        instructed = add_modality_instructions(request)
        if modalities == ["image"]:
            instructed.chat_template_kwargs = {"skip_reasoning": True}
        rendered = self.template.render(instructed, *([IMAGE_TOOL] if "image" in modalities else []))
        return rendered + (IMAGE_TOOL_CALL if modalities == ["image"] else "")

    def load_media(self, request: ChatRequest) -> list[MediaInput]:
        """Decode the media in the user's turns. The model is not shown its own earlier speech and images."""
        media: list[MediaInput] = []
        for message in request.messages:
            for part in message.content:
                if isinstance(part, TextPart) or message.role == "assistant":
                    continue
                if message.role != "user":
                    raise unsupported_field(
                        "messages", "Only a user's message can hold a recording or an image."
                    )
                media.append(self._load_part(part))
                if (length := sum(sum(item.token_counts) for item in media)) >= self.engine.context:
                    raise self.context_error(f"over {length}")
        return media

    def build_prompt(self, tokens: list[int], media: list[MediaInput]) -> Generator[Call, Any, Prompt]:
        """Replace each input's two placeholders, which no caller's text can contain, with its encodings."""
        vocabulary, rest, expanded, spans = self.vocabulary, iter(tokens), [], []
        for item in media:
            modality = "image" if isinstance(item.content, ImageInputs) else "audio"
            codes, embeddings = self._encoder_cache.get(item.digest) or (yield from self._encode(item))
            codes_placeholder, embeddings_placeholder = vocabulary.placeholders[modality]
            expanded += [
                *iter(rest.__next__, codes_placeholder),
                *codes,
                *iter(rest.__next__, embeddings_placeholder),
            ]
            spans.append(MediaEmbeddings(len(expanded), embeddings, item.digest))
            expanded += [embeddings_placeholder] * len(embeddings)
        return Prompt([*expanded, *rest], spans)

    def _load_part(self, part: AudioPart | ImagePart) -> MediaInput:
        if isinstance(part, ImagePart):
            image = self.vision_encoder.preprocess(read_image(file := part.input_image.data, "messages"))
            return MediaInput(
                image, hashlib.sha256(b"image" + file).digest(), self.vision_encoder.token_counts(image)
            )
        max_seconds = self.engine.context / TOKENS_PER_SECOND + 1
        samples = decode_mono(file := part.input_audio.data, "messages", SAMPLE_RATE, max_seconds)
        if len(samples) < MIN_SAMPLES:
            raise invalid_field("messages", "A recording is shorter than 0.1 s. Check the microphone.")
        return MediaInput(
            samples, hashlib.sha256(b"audio" + file).digest(), self.audio_encoder.token_counts(samples)
        )

    def _encode(self, item: MediaInput) -> Generator[Call, Any, tuple[list[int], Tensor]]:
        if isinstance(item.content, ImageInputs):
            codes, embeddings = yield from self.vision_encoder.encode(item.content)
            tokens = self.vocabulary.image_tokens(codes, item.content.ratio)
        else:
            units, embeddings = yield from self.audio_encoder.encode(item.content)
            tokens = [self.vocabulary.audio_units[unit] for unit in units]
        self._encoder_cache[item.digest] = tokens, embeddings
        return tokens, embeddings

    def _reply_with_media(
        self,
        request: ChatRequest,
        tokens: list[int],
        media: list[MediaInput],
        open_tag: str | None,
        ref_audio: bytes | None,
    ) -> Job:
        parser = OmniOutputParser(request, open_tag)
        router = OmniTokenRouter(self.vocabulary, request, parser, ref_audio)
        if open_tag == TOOL_CALL_TAG:
            router.begin_image()
        end = yield from self.generate_reply(
            request, (yield from self.build_prompt(tokens, media)), parser, router
        )
        if transcript := parser.tag_contents[TRANSCRIPT_TAG].strip():
            end.result = {"heard": [transcript]}
            if not parser.has_answered:  # A transcript must be what the caller asked for.
                yield Text(text=transcript)
        yield end


def _reference_audio(request: ChatRequest) -> bytes | None:
    """Return the start of the latest recording as reference audio, unless it is too short or silent."""
    for part in request.audio_parts[-1:]:
        try:
            samples = decode_mono(part.input_audio.data, "messages", _CLONING_RATE, MAX_SECONDS)
            soundfile.write(file := io.BytesIO(), samples, _CLONING_RATE, format="WAV")
            check_reference_audio(file.getvalue())
        except OmnibusError:
            return None
        return file.getvalue()
    return None


def load(spec: ModelSpec) -> HyperClovaxThinker:
    silence_logging(transformers)
    options, folder = Options.model_validate(spec.options), fetch(spec)
    thinker = HyperClovaxThinker(folder, open_weights(spec, folder), options)
    thinker.warm_up()
    return thinker
