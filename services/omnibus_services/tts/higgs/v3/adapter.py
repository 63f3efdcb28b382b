"""Higgs Audio v3: a Qwen3 whose head is tied to its codebook embeddings, with the codec in the same file."""

import json
from pathlib import Path

from transformers import Qwen3Config

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.layers.delay_pattern import apply_delay_pattern
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import EVERY_LANGUAGE
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.higgs.base_adapter import ExtraParams, HiggsAdapter
from omnibus_services.tts.higgs.network import HiggsNetwork
from omnibus_services.tts.higgs.v3.files import Options, fetch
from omnibus_services.voices.voice import Voice

_AUDIO_PREFIX = "tied.embedding.modality_embeddings.0"
_STEERING_TAGS = r"<\|\w+:[^|]+\|>"  # An example is <|emotion:anger|>.


class HiggsV3(HiggsAdapter):
    default_params = ExtraParams(temperature=1, top_k=50, top_p=0.95, ras_win_max_num_repeat=0)
    needs_transcript = False
    tags = _STEERING_TAGS
    pause_tags = r"<\|prosody:\w*pause\|>"
    lasting_tags = tuple(
        rf"<\|{kind}\w+\|>"
        for kind in ("emotion:", "style:", "prosody:speed", "prosody:pitch", "prosody:expressive")
    )

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        config, weights = json.loads((folder / "config.json").read_bytes()), Weights(folder, placement)
        text, audio = config["text_config"], config["audio_encoder_config"]
        theta = text.pop("rope_theta", None) or (text.get("rope_parameters") or {}).get("rope_theta") or 1e6
        weights.rename({r"^tied\.embedding\.text_embedding": "body.embed_tokens"})
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}
        backbone = Backbone(Qwen3Config(**text | rope), weights, "body")
        sizes = [audio["vocab_size"]] * audio["num_codebooks"]
        codes = CodebookEmbedding(weights.take(f"{_AUDIO_PREFIX}.embedding.weight"), sizes, placement)
        tied = audio.get("tie_word_embeddings", True)
        head = weights.linear(f"{_AUDIO_PREFIX}.embedding" if tied else "tied.head.modality_heads.0")
        codec_weights = weights.part(f"{_AUDIO_PREFIX}.model.", placement.as_fp32)
        weights.skip("tied.head.")
        weights.check_all_taken()
        network = HiggsNetwork(backbone, codes, head, placement)
        super().__init__(name, network, codec_weights, placement, options, EVERY_LANGUAGE)
        self._tokenizer = PromptTokenizer((folder / "tokenizer.json").read_bytes(), _STEERING_TAGS)
        self.add_profiles(options, "higgs_audio_v3", list(self.codec.codebooks.sizes))

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        encode_template = self._tokenizer.encode_template
        frames, transcript = self.reference(request, voice)
        prompt = self.text_positions(encode_template("<|tts|>"))
        if frames is not None:
            ref_template = "<|ref_text|>{text}" if transcript and "<|ref_text|>" in self._tokenizer else ""
            prompt += self.text_positions(encode_template(f"{ref_template}<|ref_audio|>", text=transcript))
            prompt += self.audio_positions(
                apply_delay_pattern(frames, self.network.bos_code, self.network.eos_code)
            )
        prompt += self.text_positions(encode_template("<|text|>{text}<|audio|>", text=text))
        return self.utterance_from_prompt(prompt, request, text)


def load(spec: ModelSpec) -> HiggsV3:
    return load_frame_adapter(HiggsV3, spec, fetch(spec), Options)
