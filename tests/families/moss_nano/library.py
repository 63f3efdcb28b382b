"""Runs the makers' model, text rules and stereo codec, with transformers 5.0.0.

Their model's code is published only with its weights, so it is put together from these, on PYTHONPATH:

- OpenMOSS/MOSS-TTS-Nano at 42b4645, for the rules for text.
- A package `moss_nano` with `modeling_moss_tts_nano.py`, from the checkpoint or from the fork
  KevinConqueror/MOSS-TTS-Nano at 78168f4, and `gpt2_decoder.py` of OpenMOSS/MOSS-TTS's local v1.5.
- A package `moss_codec_v2` with the code of OpenMOSS-Team/MOSS-Audio-Tokenizer-v2.
- mlx-audio, whose port of the prompt's pieces stands for the checkpoint's `prompting.py`.
"""

import json
import sys
from unittest.mock import patch

import torch
from sentencepiece import SentencePieceProcessor

from tests.families.moss_tts.library_delay import load_strictly, read_clip
from tests.parity.loading import do_without, one_by_one, plain_torchaudio


def speaker(folder):
    plain_torchaudio()
    do_without("moss_nano.configuration_moss_tts_nano", "moss_nano.tokenization_moss_tts_nano")
    from mlx_audio.tts.models.moss_tts_nano import text as prompting

    sys.modules["moss_nano.prompting"] = prompting
    from moss_codec_v2.modeling_moss_audio_tokenizer import MossAudioTokenizerConfig, MossAudioTokenizerModel
    from moss_nano.modeling_moss_tts_nano import MossTTSNanoForCausalLM
    from transformers import GPT2Config, PreTrainedConfig
    from tts_robust_normalizer_single_script import normalize_tts_text

    config = PreTrainedConfig()
    config.update(json.loads((folder / "config.json").read_text()))
    config.gpt2_config = GPT2Config(**config.gpt2_config)
    config.attn_implementation = config.local_transformer_attn_implementation = "sdpa"
    model = MossTTSNanoForCausalLM(config).eval()
    model.load_state_dict(torch.load(folder / "pytorch_model.bin", weights_only=True))
    codec = load_strictly(MossAudioTokenizerModel, MossAudioTokenizerConfig, folder / "audio_tokenizer")
    tokenizer = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))

    def speak(request):
        # torchaudio's own files need a library that is not installed.
        with patch.multiple("torchaudio", load=lambda path: (read_clip(path), 48_000), save=lambda *_: None):
            result = model.inference(
                normalize_tts_text(request["input"]),
                "unused.wav",
                "voice_clone",
                prompt_audio_path=request["ref_audio"],
                text_tokenizer=tokenizer,
                audio_tokenizer=codec,
                max_new_frames=request["max_new_tokens"],
                audio_repetition_penalty=1.2,
                voice_clone_max_text_tokens=75,
            )
        return result["waveform"].mean(0).clamp(-1, 1)

    return one_by_one(speak), "MOSS-TTS-Nano's code, as in KevinConqueror/MOSS-TTS-Nano 78168f4"
