"""Implements MOSS-TTS's adapter. The prompt is a user turn that fills in a template."""

import json
from pathlib import Path
from typing import Any

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import language_name
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.frame_engine import build_engine, max_slots
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.frame_inputs import Position, to_columns
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.moss_tts.codec import MossCodecDecoder, MossReferenceEncoder, load_quantizer
from omnibus_services.tts.moss_tts.files import Options, codec_folder, fetch, is_local
from omnibus_services.tts.moss_tts.network import MossDelayNetwork, MossLocalNetwork
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params
from omnibus_services.voices.voice import Voice

_LANGUAGES = "ar cs da de el en es fa fi fr he hi hu it ja ko mk ms nl pl pt ro ru sv sw th tl tr vi yue zh"
_PREFIX = ("user\n", "<user_inst>\n- Reference(s):\n")
_TEMPLATE = (
    "\n- Instruction:\n{}\n- Tokens:\nNone\n- Quality:\nNone\n- Sound Event:\nNone\n- Ambient Sound:\nNone"
    "\n- Language:\n{}\n- Text:\n"
)


class MossTTS(CloningAdapter):
    default_params: SpeechSamplingParams = SpeechSamplingParams(temperature=1.7, top_k=25, top_p=0.8)
    needs_transcript = False
    tags = pause_tags = r"\[pause [\d.]+s\]"

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        self._config = config = json.loads((folder / "config.json").read_bytes())
        codec = codec_folder(folder, config, options)
        sizes = json.loads((codec / "config.json").read_bytes())
        codec_weights = Weights(codec, placement.as_fp32)
        quantizer = load_quantizer(codec_weights, config["n_vq"])
        self.codec = MossCodecDecoder(sizes, codec_weights, quantizer, max_slots(placement, options))
        cloner = MossReferenceEncoder(name, sizes, codec_weights, quantizer)
        codec_weights.check_all_taken()
        weights = Weights(folder, placement)
        self.network = (MossLocalNetwork if is_local(config) else MossDelayNetwork)(config, weights)
        weights.check_all_taken()
        super().__init__(
            build_engine(self.network, StreamingDecoder(self.codec), placement, options),
            cloner,
            _LANGUAGES.split(),
            instructions=True,
        )
        self._tokenizer = PromptTokenizer((folder / "tokenizer.json").read_bytes())
        self.frame_format = FrameFormat.of_codes(self.codec.codebooks.sizes)
        self.add_profiles(options, "moss_tts", list(self.codec.codebooks.sizes))

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        network, frames = self.network, self.reference(request, voice)[0]
        start, end, audio_token = (
            self._config[f"audio_{name}_token_id"] for name in ("start", "end", "user_slot")
        )
        fields = _TEMPLATE.format(
            (request.instructions or "").strip() or None, language_name(request.language)
        )
        suffix = (fields, text, "\n</user_inst>")
        prompt = self._token_positions(self._tokenizer.encode_template("<|im_start|>"))
        if frames is None:
            prompt += self._text_positions(*_PREFIX, "None", *suffix)
        else:
            prompt += self._text_positions(*_PREFIX, "" if is_local(self._config) else "[S1]:\n")
            prompt += self._token_positions([start])
            prompt += [(audio_token, tuple(row)) for row in network.rows_of(frames).astype(int).tolist()]
            prompt += self._token_positions([end]) + self._text_positions(*suffix)
        prompt += self._token_positions(
            self._tokenizer.encode_template("<|im_end|>\n<|im_start|>assistant\n")
        )
        params = apply_extra_params(self.default_params, request)
        stop_params = SpeechSamplingParams(
            temperature=network.stop_temperature if params.temperature else 0, top_k=0, top_p=1
        )
        steps: dict[str, list[Any]] = {
            "tokens": [start, network.gen_token],
            "stop_params": [stop_params.as_row()],
            "params": [params.as_row()],
        }
        return Utterance(
            to_columns(prompt, "tokens", "rows"),
            prompt,
            steps,
            self.frame_limit(text),
            network.first_history,
            frames_of=network.frames_of,
        )

    def _text_positions(self, *pieces: str) -> list[Position]:
        """Tokenize the pieces. The local variant was trained with each piece tokenized separately."""
        parts = pieces if is_local(self._config) else ["".join(pieces)]
        return self._token_positions([token for part in parts for token in self._tokenizer.encode(part)])

    def _token_positions(self, tokens: list[int]) -> list[Position]:
        return [(token, (self.network.pad_code,) * self.network.num_codebooks) for token in tokens]


def load(spec: ModelSpec) -> MossTTS:
    return load_frame_adapter(MossTTS, spec, fetch(spec), Options)
