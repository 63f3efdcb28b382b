"""Runs the makers' whole pipeline, `IndexTTS2.infer`, of either version.

PYTHONPATH needs index-tts/index-tts at ee40fa7. Install transformers 4.52.1, torchaudio, librosa, einops,
munch, omegaconf, openai-whisper, tiktoken, sentencepiece and wetext.
"""

import platform
import random
import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
import yaml

from tests.parity.loading import do_without, one_by_one, plain_torchaudio

_EMOTION_FIELDS = ("emo_alpha", "emo_vector", "use_emo_text", "emo_text")


def _resize(function, sizes):
    """Replace the sizes that a constructor has as literals, and takes from no config."""
    literals = (sizes.get(each, each) for each in function.__code__.co_consts)
    function.__code__ = function.__code__.replace(co_consts=tuple(literals))


def _load(folder, config):
    import transformers

    qwen = SimpleNamespace(
        from_pretrained=lambda path, **_: transformers.Qwen3ForCausalLM.from_pretrained(path)
    )
    sys.modules["modelscope"] = SimpleNamespace(AutoModelForCausalLM=qwen)  # It would load in float16.
    module = import_module("indextts.infer_v2" if config["version"] == 2 else "indextts.infer_v2_5")
    features = config["semantic_codec"]["hidden_size"]
    _resize(module.UnifiedVoice.__init__, {1024: features})
    _resize(module.MyModel.__init__, {1024: features, 1280: config["gpt"]["model_dim"]})
    if config["version"] != 2:  # Its w2v-BERT has one layer.
        _resize(module.IndexTTS2.get_emb.__wrapped__, {17: 1})
    # They give the features' width as their length, which masks nothing only at the published width.
    conformer = import_module("indextts.gpt.conformer_encoder")
    conformer.make_pad_mask = lambda _, length: torch.zeros(1, length, dtype=torch.bool)
    _resize(module.CAMPPlus.__init__, {(12, 24, 16): (1, 2, 1)})
    module.CAMPPlus = partial(module.CAMPPlus, growth_rate=2, bn_size=2, init_channels=8)
    if config["version"] == 2:  # Without these paths, it would run its downloader.
        names = {"w2v_bert": "w2v-bert-2.0", "semantic_codec": "semantic_codec_model.safetensors"}
        names |= {"campplus": "campplus_cn_common.bin", "bigvgan": "bigvgan"}
        paths = {key: str(folder / "hf_cache" / name) for key, name in names.items()}
        module.IndexTTS2 = partial(module.IndexTTS2, aux_paths=paths)
    with patch.object(platform, "system", lambda: "Darwin"):  # There they normalise text with wetext.
        model = module.IndexTTS2(str(folder / "config.yaml"), str(folder), device="cpu", use_qwen_emo=True)

    # Their loaders pass over a tensor that is missing or spare.
    saved = {name: state for name, state in model.gpt.state_dict().items() if "inference_model" not in name}
    assert saved.keys() - {"gpt.wte.weight"} == torch.load(folder / "gpt.pth").keys()
    for name, part in model.s2mel.models.items():
        part.load_state_dict(torch.load(folder / "s2mel.pth")["net"][name])
    if config["version"] != 2:
        model.semantic_codec.load_state_dict(torch.load(folder / "codec.pth")["model"])
    _, report = model.semantic_model.from_pretrained(
        folder / "hf_cache/w2v-bert-2.0", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def speaker(folder):
    plain_torchaudio()
    do_without("audiotools", "argbind", "matplotlib", "fugashi")
    import librosa
    import torchaudio

    config = yaml.safe_load((folder / "config.yaml").read_text())
    model, read = _load(folder, config), librosa.load
    solve = model.s2mel.models["cfm"].inference

    def read_once(path, sr=22_050):
        """They resample a recording's emotion by another route than its voice. Omnibus takes one route."""
        return torchaudio.functional.resample(torch.from_numpy(read(path)[0]), 22_050, sr).numpy(), sr

    librosa.load = read_once

    def speak(request):
        def solve_with_our_noise(*arguments, **keywords):
            torch.manual_seed(request.get("seed", random.getrandbits(32)))
            return solve(*arguments, **keywords)

        model.s2mel.models["cfm"].inference = solve_with_our_noise
        params = request.get("extra_params", {})
        fields = {name: params[name] for name in _EMOTION_FIELDS if name in params}
        if config["version"] != 2:
            fields["lang"] = params.get("lang") or request.get("language", "zh")
            fields["text_normalization"] = params.get("text_normalization", True)
            fields["duration_factor"] = 1 / request.get("speed", 1)
        chunks = model.infer(
            request["ref_audio"],
            request["input"],
            None,
            emo_audio_prompt=request.get("emo_audio"),
            stream_return=True,
            num_beams=1,
            top_k=1 if params.get("temperature") == 0 else 30,
            max_mel_tokens=request["max_new_tokens"],
            **fields,
        )
        return torch.cat(list(chunks)[:-1], 1) / 32_767  # The last chunk is a pause.

    return one_by_one(speak), "index-tts/index-tts ee40fa7"
