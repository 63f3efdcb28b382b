"""Implements GLM-TTS's adapter. The model only clones, by continuing the reference audio."""

import json
from pathlib import Path

from transformers import LlamaConfig

from omnibus.errors import invalid_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.segments import SegmentDecoder
from omnibus_services.engine.layers.backbone import Backbone, take_head
from omnibus_services.engine.layers.token_lm import TokenLM, TokenLMConfig
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import RanksTokenizer, read_ranks
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.text.readings import apply_readings
from omnibus_services.text.spellers import spell_chinese_or_english
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.flow_reference import FlowReference
from omnibus_services.tts.frame_engine import build_engine
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.glm_tts.codec import GLMCodec
from omnibus_services.tts.glm_tts.files import TEXT_TOKENIZER, Options, fetch, speaker_encoder_folder
from omnibus_services.tts.glm_tts.reference import GLMReferenceEncoder, WhisperVQ
from omnibus_services.tts.glm_tts.text import prepare_text
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params
from omnibus_services.voices.voice import Voice

_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MIN_TOKEN_RATIO, _MAX_TOKEN_RATIO = 2, 20  # These bound the speech tokens per text token.
_MAX_TRANSCRIPT_BYTES = 1024  # The longest sample says about half of this. Spelling out more would be slow.


class GLMTTS(CloningAdapter):
    default_params: SpeechSamplingParams = SpeechSamplingParams(temperature=1, top_k=25, top_p=0.8)
    only_clones = True
    spell, prepare_text = staticmethod(spell_chinese_or_english), staticmethod(prepare_text)
    segment_bytes = 0
    max_sentence_bytes = 200  # Its makers' code cuts at about as much speech, which is 60 Chinese characters.

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        self._tokenizer = _load_tokenizer(folder / TEXT_TOKENIZER)
        speech_tokenizer = WhisperVQ(folder / "speech_tokenizer", placement.as_fp32)
        cloner = GLMReferenceEncoder(name, speech_tokenizer, speaker_encoder_folder(folder, options))
        self.codec = GLMCodec(folder, placement)
        self.network = _load_network(
            folder / "llm", placement, self._tokenizer, len(speech_tokenizer.codebook)
        )
        engine = build_engine(self.network, SegmentDecoder(self.codec), placement, options)
        super().__init__(engine, cloner, ("zh", "en"))

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        if len((voice.ref_text or "").encode()) > _MAX_TRANSCRIPT_BYTES:
            raise invalid_field(
                "ref_text",
                f"It may have {_MAX_TRANSCRIPT_BYTES} bytes, whatever the model's max_context. "
                "Send only what the sample says.",
            )

    def prepare_transcript(self, transcript: str) -> str:
        return prepare_text(apply_readings(transcript, spell_chinese_or_english(transcript, "und")))

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        reference = voice.features or FlowReference()  # Only the warm-up has no features.
        transcript = (voice.ref_text or "").strip()
        text_tokens = self._tokenizer.encode(text)
        prompt = [
            *self._tokenizer.encode(f"{transcript} "),
            *text_tokens,
            self._tokenizer.tag_id("<|begin_of_audio|>"),
            *(reference.tokens + self.network.config.codes.start).tolist(),
        ]
        return self.network.utterance(
            prompt,
            apply_extra_params(self.default_params, request).ras_rows(),
            limit=_MAX_TOKEN_RATIO * len(text_tokens),
            min_tokens=_MIN_TOKEN_RATIO * len(text_tokens),
            codec_state=reference,
        )


def _load_tokenizer(folder: Path) -> RanksTokenizer:
    added = json.loads((folder / "tokenizer_config.json").read_bytes())["added_tokens_decoder"]
    tags = {tag["content"]: int(token) for token, tag in added.items()}
    return RanksTokenizer(read_ranks(folder / "tokenizer.model"), _SPLIT_PATTERN, tags)


def _load_network(folder: Path, placement: Placement, tokenizer: RanksTokenizer, num_codes: int) -> TokenLM:
    config, weights = LlamaConfig.from_pretrained(folder), Weights(folder, placement)
    backbone, head = Backbone(config, weights), take_head(config, weights)
    weights.check_all_taken()
    first = tokenizer.tag_id("<|audio_0|>")
    tokens = TokenLMConfig(range(first, first + num_codes), [tokenizer.tag_id("<|user|>")], ras_window=10)
    return TokenLM(tokens, backbone, backbone.embed, head, placement)


def load(spec: ModelSpec) -> GLMTTS:
    return load_frame_adapter(GLMTTS, spec, fetch(spec), Options)
