"""Runs the makers' own inference class and codec, with transformers 5.0.0.

It needs OpenMOSS/MOSS-TTS at 58b20a0 with its submodule, and its folder moss_tts_realtime, on PYTHONPATH.
That code has the real checkpoint's two pad tokens and its 16 codebooks as constants, which are adapted here.
"""

import torch
from tokenizers import Tokenizer

from tests.families.moss_tts.library_delay import load_codec, load_strictly, read_clip
from tests.parity.loading import one_by_one, plain_torchaudio

_REAL_AUDIO_PAD = 151_654  # The text's pad follows it.


class _WithRealPads:
    pad_token_id = 0

    def __init__(self, tokenizer):
        self._tokenizer, self._audio_pad = tokenizer, tokenizer.token_to_id("<|audio_pad|>")
        self.shift = _REAL_AUDIO_PAD - self._audio_pad

    def encode(self, text):
        return [n + self.shift * (n - self._audio_pad in (0, 1)) for n in self._tokenizer.encode(text).ids]

    def __call__(self, texts):
        return {"input_ids": self.encode(texts) if isinstance(texts, str) else list(map(self.encode, texts))}


def speaker(folder):
    plain_torchaudio()
    from inferencer import MossTTSRealtimeInference
    from mossttsrealtime.modeling_mossttsrealtime import MossTTSRealtime, MossTTSRealtimeConfig

    def read_config(**settings):
        config = MossTTSRealtimeConfig(**settings, attn_implementation="sdpa")
        config.local_config.rvq = config.rvq
        return config

    model, codec = load_strictly(MossTTSRealtime, read_config, folder), load_codec(folder)
    tokenizer = _WithRealPads(Tokenizer.from_file(str(folder / "tokenizer.json")))
    shift = tokenizer.shift
    model.embed_tokens[0].register_forward_pre_hook(lambda _, ids: ids[0] - shift * (ids[0] > shift))
    inference = MossTTSRealtimeInference(model, tokenizer, codec=codec)
    inference.channels = inference.processor.channels = model.config.rvq
    inference._load_audio = lambda path, **_: read_clip(path)

    def speak(request):
        frames = request["max_new_tokens"]
        (codes,) = inference.generate(
            request["input"], request["ref_audio"], max_length=frames - 1, temperature=0
        )
        return codec.decode(torch.from_numpy(codes).T).audio.clamp(-1, 1)

    return one_by_one(speak), "OpenMOSS/MOSS-TTS 58b20a0"
