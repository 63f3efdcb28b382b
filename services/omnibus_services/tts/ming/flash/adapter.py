"""Implements Ming-flash's adapter. Its talker is the dense model under other names, with built-in voices."""

import json
from dataclasses import replace
from pathlib import Path

from omnibus.errors import SetupError
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.media.audio_io import decode_mono
from omnibus_services.media.reference_audio import MAX_SECONDS
from omnibus_services.runtime.jobs import run_inline_for_result
from omnibus_services.spec import ModelSpec, explain_load_errors
from omnibus_services.text.spellers import spell_chinese_or_english
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.ming.base_adapter import MingAdapter
from omnibus_services.tts.ming.flash.files import Options, fetch, read_presets
from omnibus_services.tts.ming.network import FLOW_STEPS
from omnibus_services.tts.ming.reference_encoder import MingReferenceEncoder
from omnibus_services.voices.voice import Voice

_KEY_RENAMES = {
    r"^model\.": "model.model.",
    r"^cfm\.": "flowloss.cfm.",
    r"^aggregator\.": "linear_proj_audio.",
}


class FlashReferenceEncoder(MingReferenceEncoder):
    pads_start = True

    def mode(self, request: SpeechRequest, voice: Voice) -> str:
        """The flow continues the clip's latents even where the prompt has no transcript for them."""
        return "vector" if request.x_vector_only_mode else "latents"


class MingFlash(MingAdapter):
    encoder_class = FlashReferenceEncoder
    tokenizer_file = "llm/tokenizer.json"
    caption_end = "<|im_end|>"
    plain_text_is_style = True
    spell = staticmethod(spell_chinese_or_english)
    min_patches = 12
    segment_bytes = max_sentence_bytes = 150  # The authors' segments have at most 50 Chinese characters.

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        folder /= "talker"
        talker, llm, vae = (
            json.loads((folder / part / "config.json").read_bytes()) for part in ("", "llm", "vae")
        )
        if talker["steps"] != FLOW_STEPS or any(
            talker[part].get("pe_attn_head") is not None for part in ("flowmodel", "aggregator")
        ):
            raise SetupError(f"{folder} must have {FLOW_STEPS} steps, and no pe_attn_head.")
        patches = {key: talker[key] for key in ("patch_size", "history_patch_size")}
        config = {
            "llm_config": llm,
            "audio_tokenizer_config": vae,
            "ditar_config": talker["flowmodel"] | patches,
            "aggregator_config": talker["aggregator"],
        }
        weights = Weights(folder, placement)
        weights.rename(_KEY_RENAMES)
        super().__init__(name, folder, config, weights, Weights(folder / "vae", placement.as_fp32), options)
        self._presets = {name: (folder / clip, text) for name, (clip, text) in read_presets(folder).items()}
        speakers = (*self.capabilities.supported_speakers, *self._presets)
        self.capabilities = replace(self.capabilities, supported_speakers=speakers)

    def warm_up(self, voice: Voice) -> None:
        for name, (clip, transcript) in self._presets.items():
            with explain_load_errors(clip, "audio"):
                samples = decode_mono(clip.read_bytes(), "voice", self.cloner.sample_rate, MAX_SECONDS)
            features = run_inline_for_result(self.cloner.encode(self.cloner.preprocess(samples), "latents"))
            self._profiles[name] = Voice(ref_text=transcript, features=features)
        super().warm_up(voice)


def load(spec: ModelSpec) -> MingFlash:
    return load_frame_adapter(MingFlash, spec, fetch(spec), Options)
