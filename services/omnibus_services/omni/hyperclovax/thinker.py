"""The thinker: a Llama that reads recordings and pictures, and writes their codes among its words."""

import hashlib
import io
import json
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers
from cachetools import LRUCache
from torch import Tensor

from omnibus import ChatRequest, OmnibusError, Text
from omnibus.encoders import Samples
from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.requests.chat import AudioPart, ImagePart, TextPart
from omnibus_services.engine.loading.device import choose_placement
from omnibus_services.engine.loading.weights import Weights, silence_logging
from omnibus_services.engine.runner.llm_engine import MediaEmbeddings, Prompt
from omnibus_services.media.audio_io import decode_mono
from omnibus_services.media.image_io import read_image
from omnibus_services.media.reference_audio import MAX_SECONDS, check_reference_audio
from omnibus_services.omni.hyperclovax import audio_encoder as hearing
from omnibus_services.omni.hyperclovax.files import Options, fetch
from omnibus_services.omni.hyperclovax.prompt import PAINT, PAINT_CALL, PAINT_TOOL, asking_for_outputs
from omnibus_services.omni.hyperclovax.routing import HEARD, TagReader, TokenRouter
from omnibus_services.omni.hyperclovax.vision_encoder import Picture, Seeing
from omnibus_services.omni.hyperclovax.vocabulary import Vocabulary
from omnibus_services.runtime.jobs import Call, Job
from omnibus_services.spec import ModelSpec, loading
from omnibus_services.thinker.chat_model import ChatModel, engine_of
from omnibus_services.thinker.output_parser import CALL, THINK

_REMEMBERED_MEDIA = 32  # each turn of a chat sends those of the earlier ones again
_CLONING_RATE = 24_000


@dataclass(frozen=True)
class Medium:
    content: Samples | Picture
    digest: bytes
    lengths: tuple[int, int]  # of its codes and of its vectors, in tokens


class Thinker(ChatModel):
    temperature = 0.7  # the makers'; greedy pictures come out flat
    control = r"<\|"

    def __init__(self, folder: Path, weights: Weights, options: Options) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.vocabulary = Vocabulary(config, tokenizer, weights.placement.device)
        self.hearing, self.seeing = hearing.Hearing(config, weights), Seeing(folder, config, weights)
        weights.skip("model.video_audio_compressor.")
        llama = transformers.LlamaConfig(**config["text_config"])
        super().__init__(
            folder, llama, tokenizer, engine_of(llama, weights, options, "model.language_model."), options
        )
        self.ends |= {tokenizer.get_vocab().get(f"<|{name}|>") for name in ("im_end", "endofturn")}
        self.capabilities["omni"] = True
        self._encoded: LRUCache[bytes, tuple[list[int], Tensor]] = LRUCache(_REMEMBERED_MEDIA)

    def job(self, request: ChatRequest) -> Job:
        outputs = request.modalities or ["text"]
        if "image" not in outputs and any(tool["function"]["name"] == PAINT for tool in request.tools):
            raise unsupported_field(
                "tools", f"Ask for `image` in `modalities`, which brings {PAINT} with it."
            )
        rendered = self.rendered(request)
        tokens, media = self.fitting_tokens(rendered), self.media(request)
        if (length := len(tokens) + sum(sum(medium.lengths) - 2 for medium in media)) >= self.engine.context:
            raise self.too_long(length)
        if outputs == ["image"]:
            if length + (needs := len(self.vocabulary.grid) + 2) > self.engine.context:
                raise self.too_long(length)
            if (request.max_tokens or needs) < needs:
                raise invalid_field("max_tokens", f"A picture alone takes {needs}. Raise it.")
        inside = CALL if outputs == ["image"] else THINK if rendered.rstrip().endswith(THINK) else None
        may_clone = "audio" in outputs and request.chosen_voice in (None, "default")
        sample = _to_clone(request) if may_clone else None
        return self._reply(request, tokens, media, inside, sample)

    def rendered(self, request: ChatRequest) -> str:
        """Where a picture is all that is wanted, its call is begun for the model, which can forget to."""
        outputs = request.modalities or ["text"]
        asked = asking_for_outputs(request)
        if outputs == ["image"]:
            asked.chat_template_kwargs = {"skip_reasoning": True}
        rendered = self.template.render(asked, *([PAINT_TOOL] if "image" in outputs else []))
        return rendered + (PAINT_CALL if outputs == ["image"] else "")

    def media(self, request: ChatRequest) -> list[Medium]:
        """Those of the user's turns. The model is not shown its own earlier speech and pictures."""
        media: list[Medium] = []
        for message in request.messages:
            for part in message.content:
                if isinstance(part, TextPart) or message.role == "assistant":
                    continue
                if message.role != "user":
                    raise unsupported_field(
                        "messages", "Only a user's message can hold a recording or a picture."
                    )
                media.append(self._medium(part))
                if (length := sum(sum(medium.lengths) for medium in media)) >= self.engine.context:
                    raise self.too_long(f"over {length}")
        return media

    def prompt(self, tokens: list[int], media: list[Medium]) -> Generator[Call, Any, Prompt]:
        """Each medium has two placeholders, which no caller's text can hold."""
        vocabulary, rest, encode_template, spans = self.vocabulary, iter(tokens), [], []
        for medium in media:
            is_picture = isinstance(medium.content, Picture)
            codes, vectors = self._encoded.get(medium.digest) or (yield from self._encode(medium))
            for_codes, for_vectors = vocabulary.placeholders["image" if is_picture else "audio"]
            encode_template += [*iter(rest.__next__, for_codes), *codes, *iter(rest.__next__, for_vectors)]
            spans.append(MediaEmbeddings(len(encode_template), vectors, medium.digest))
            encode_template += [for_vectors] * len(vectors)
        return Prompt([*encode_template, *rest], spans)

    def _medium(self, part: AudioPart | ImagePart) -> Medium:
        if isinstance(part, ImagePart):
            picture = self.seeing.prepared(read_image(file := part.input_image.data, "messages"))
            return Medium(picture, hashlib.sha256(b"image" + file).digest(), self.seeing.lengths(picture))
        too_long = self.engine.context / hearing.TOKENS_A_SECOND + 1
        samples = decode_mono(file := part.input_audio.data, "messages", hearing.RATE, too_long)
        if len(samples) < hearing.SHORTEST:
            raise invalid_field("messages", "A recording is shorter than 0.1 s. Check the microphone.")
        return Medium(samples, hashlib.sha256(b"audio" + file).digest(), self.hearing.lengths(samples))

    def _encode(self, medium: Medium) -> Generator[Call, Any, tuple[list[int], Tensor]]:
        if isinstance(medium.content, Picture):
            codes, vectors = yield from self.seeing.encode(medium.content)
            tokens = self.vocabulary.picture(codes, medium.content.ratio)
        else:
            units, vectors = yield from self.hearing.encode(medium.content)
            tokens = [self.vocabulary.units[unit] for unit in units]
        self._encoded[medium.digest] = tokens, vectors
        return tokens, vectors

    def _reply(
        self,
        request: ChatRequest,
        tokens: list[int],
        media: list[Medium],
        inside: str | None,
        sample: bytes | None,
    ) -> Job:
        reader = TagReader(request, inside)
        routing = TokenRouter(self.vocabulary, request, reader, sample)
        if inside == CALL:
            routing.begin_picture()
        end = yield from self.write(request, (yield from self.prompt(tokens, media)), reader, routing)
        if heard := reader.noted[HEARD].strip():
            end.result = {"heard": [heard]}
            if not reader.has_answered:  # then a transcript is what was asked for
                yield Text(text=heard)
        yield end


def _to_clone(request: ChatRequest) -> bytes | None:
    """The start of the latest recording, unless it is too short or silent."""
    for part in request.recordings[-1:]:
        try:
            samples = decode_mono(part.input_audio.data, "messages", _CLONING_RATE, MAX_SECONDS)
            soundfile.write(file := io.BytesIO(), samples, _CLONING_RATE, format="WAV")
            check_reference_audio(file.getvalue())
        except OmnibusError:
            return None
        return file.getvalue()
    return None


def load(spec: ModelSpec) -> Thinker:
    silence_logging(transformers)
    options, folder = Options.model_validate(spec.options), fetch(spec)
    with loading(folder / "config.json", "HyperCLOVAX-SEED-Omni"):
        thinker = Thinker(folder, Weights(folder, choose_placement(spec, gpu_dtype=torch.bfloat16)), options)
    thinker.warm_up()
    return thinker
