"""Runs the makers' own classes, from the package step-audio2 1.0.0.

It needs transformers 4.57.3, s3tokenizer 0.3.0, torchaudio, librosa, einops, onnxruntime, and HyperPyYAML
with ruamel.yaml 0.18. The makers' LM is code in the published checkpoint that wraps transformers' Qwen2, so
that Qwen2 takes its place.
"""

import json
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace
from unittest.mock import patch

import onnxruntime
import torch
import transformers
from safetensors.torch import load_file

from tests.parity.loading import one_by_one, plain_torchaudio, sample_of

_READ_ALOUD = "以自然的语速读出下面的文字。"


def _load_qwen2(folder, **_):
    config = transformers.Qwen2Config(**json.loads((folder / "config.json").read_text())["text_config"])
    with transformers.modeling_utils.no_init_weights():
        network = transformers.Qwen2ForCausalLM(config).eval()
    saved = load_file(folder / "model.safetensors")
    network.load_state_dict(
        {name: saved[name] for name in saved if not name.startswith(("encoder.", "adapter."))}
    )
    generate = network.generate
    network.generate = lambda wavs, wav_lens, **inputs: generate(**inputs, stopping_criteria=network.stops)
    return network


def _load_speech_tokenizer(path):
    """The makers convert the published file to torch, so the tests' small one runs as it is."""
    session = onnxruntime.InferenceSession(path)

    def quantize(mels, lengths):
        [tokens] = session.run(None, {"feats": mels.numpy(), "feats_length": lengths.numpy()})
        return torch.from_numpy(tokens), torch.tensor([tokens.shape[1]])

    network = torch.nn.Module()
    network.quantize = quantize
    return network


def _stay_on_the_cpu():
    tensor, zeros = torch.tensor, torch.zeros
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
    torch.tensor = lambda *values, device=None, **options: tensor(*values, **options)
    # Their buffer for streaming, which is not used here, would take 2 GB.
    torch.zeros = lambda *shape, **options: (torch.empty if len(shape) == 6 else zeros)(*shape, **options)


def speaker(folder):
    plain_torchaudio()
    import s3tokenizer
    import stepaudio2
    import token2wav
    import torchaudio
    from flashcosyvoice.modules.hifigan import ConvRNNF0Predictor, HiFTGenerator

    _stay_on_the_cpu()
    s3tokenizer.load_model = _load_speech_tokenizer
    stepaudio2.AutoModelForCausalLM = SimpleNamespace(from_pretrained=_load_qwen2)
    stepaudio2.AutoTokenizer = transformers.Qwen2TokenizerFast
    width = len(torch.load(folder / "token2wav/hift.pt")["conv_pre.bias"])
    pitch = ConvRNNF0Predictor(cond_channels=width)
    token2wav.HiFTGenerator = partial(HiFTGenerator, base_channels=width, f0_predictor=pitch)
    is_base = folder.name.endswith("-Base")
    model = (stepaudio2.StepAudio2Base if is_base else stepaudio2.StepAudio2)(folder)
    decoder, sounds = token2wav.Token2wav(folder / "token2wav"), []
    torchaudio.load = lambda path, **_: (torch.from_numpy(sample_of({"ref_audio": path}))[None], 24_000)
    torchaudio.save = lambda _, sound, **__: sounds.append(sound)
    first_code = model.llm_tokenizer.convert_tokens_to_ids("<audio_0>")
    source_noise = torch.randn(1, 400 * 480, 9, generator=torch.Generator().manual_seed(0)).repeat(1, 4, 1)

    def codes_in(tokens):
        """The makers write the published numbers of these tokens into their code."""
        return [token - first_code for token in tokens if 0 <= token - first_code < decoder.flow.vocab_size]

    def has_enough(limit, tokens, _):
        """The makers drop the last token, which they take for the end."""
        return torch.tensor([len(codes_in(tokens[0, :-1].tolist())) >= limit])

    def speak(request):
        task = "\n".join(filter(None, [request.get("instructions"), _READ_ALOUD]))
        turns = [
            {"role": "system", "content": task},
            {"role": "human", "content": request["input"]},
            {"role": "assistant", "content": "<tts_start>", "eot": False},
        ]
        model.llm.stops = [partial(has_enough, request["max_new_tokens"])]
        tokens, _, _ = model(
            [f"{task}\n", f"{request['input']}<tts_start>"] if is_base else turns,
            min_new_tokens=5,
            repetition_penalty=request.get("extra_params", {}).get("repetition_penalty", 1.05),
        )
        # The reference gets the same noise as Omnibus.
        noise = torch.randn(4000, 80, generator=torch.Generator().manual_seed(request.get("seed", 0)))
        decoder.flow.decoder.rand_noise = noise.T[None]
        with patch("torch.randn_like", lambda like: source_noise[:, : like.shape[1], : like.shape[2]]):
            decoder(codes_in(tokens), request["ref_audio"])
        return sounds.pop()

    return one_by_one(speak), f"step-audio2 {version('step-audio2')}"
