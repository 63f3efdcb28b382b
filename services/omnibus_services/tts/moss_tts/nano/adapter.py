"""Implements MOSS-TTS-Nano's adapter. The prompt is MOSS-TTS's form, with only the voice and the text."""

import json
import re
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec, explain_load_errors
from omnibus_services.text.spellers import spell_multilingual
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.moss_tts.base_adapter import MossCloner, PenalisedParams
from omnibus_services.tts.moss_tts.files import codec_folder
from omnibus_services.tts.moss_tts.nano.files import CODEC, TOKENIZER, WEIGHTS, Options, fetch
from omnibus_services.tts.moss_tts.nano.network import NanoNetwork
from omnibus_services.tts.moss_tts.nano.text import prepare_text
from omnibus_services.tts.moss_tts.prompt import Prompter
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.voices.voice import Voice

_TAG = re.compile(r"<([^<>\s]+)>")  # SentencePiece would take a special token's spelling for that token.


class MossNano(MossCloner):
    default_params: PenalisedParams = PenalisedParams(
        temperature=0.8, top_k=25, top_p=0.95, repetition_penalty=1.2
    )
    only_clones = True
    profile_type = "moss_tts_nano"
    segment_pause = 0.24
    spell, prepare_text = staticmethod(spell_multilingual), staticmethod(prepare_text)

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        config, weights = (
            json.loads((folder / "config.json").read_bytes()),
            Weights(folder / WEIGHTS, placement),
        )
        self.network = NanoNetwork(config, weights)
        weights.check_all_taken()
        with explain_load_errors(folder / TOKENIZER, "a SentencePiece model"):
            self._tokenizer = SentencePieceProcessor(model_file=str(folder / TOKENIZER))
        self._prompter = Prompter(self.network, config, self._tokenizer.encode)
        super().__init__(name, codec_folder(folder, options, CODEC), placement, options)

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        frames, params = self.reference(request, voice)[0], apply_extra_params(self.default_params, request)
        references = [] if frames is None else [frames]
        return self._prompter.utterance(
            _TAG.sub(r" \1 ", text), {}, params, self.frame_limit(text), references
        )


def load(spec: ModelSpec) -> MossNano:
    return load_frame_adapter(MossNano, spec, fetch(spec), Options)
