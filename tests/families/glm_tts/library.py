"""Runs zai-org/GLM-TTS at c5dc7ae, which must be on PYTHONPATH.

It needs transformers 4.57.3, torchaudio, librosa, einops, inflect, onnxruntime, tiktoken,
x_transformers 1.42.26, WeTextProcessing 1.0.3, emoji and pronouncing.
"""

import json
import os
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import yaml

from tests.parity.loading import do_without, one_by_one, plain_torchaudio, sample_of


def _stay_on_the_cpu():
    """Their front end names CUDA wherever it runs."""
    import transformers

    def on_cpu(function):
        def place(value):
            return "cpu" if isinstance(value, str) and value == "cuda" else value

        return lambda *given, **named: function(*map(place, given), **{k: place(v) for k, v in named.items()})

    for owner in (torch.Tensor, torch.nn.Module):
        owner.to, owner.cuda = on_cpu(owner.to), lambda self: self
    transformers.BatchFeature.to = on_cpu(transformers.BatchFeature.to)
    transformers.WhisperFeatureExtractor.__call__ = on_cpu(transformers.WhisperFeatureExtractor.__call__)


def _tokenizer(folder):
    """Their tokenizer's class is published only with the weights. transformers' converter has its pattern."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    tags = [tag["content"] for tag in added.values()]
    return TikTokenConverter(str(folder / "tokenizer.model"), additional_special_tokens=tags).converted()


def _llm(folder, tokenizer, num_codes):
    from llm.glmtts import GLMTTS
    from safetensors.torch import load_file

    llm = GLMTTS(str(folder / "config.json"), spk_prompt_dict_path=None).eval()
    saved = load_file(folder / "model.safetensors")
    llm.llama.load_state_dict(saved | {"lm_head.weight": saved["model.embed_tokens.weight"]})
    names = {"ats": "audio_0", "ate": f"audio_{num_codes - 1}", "boa": "begin_of_audio", "eoa": "user"}
    llm.set_runtime_vars(
        {key: tokenizer.token_to_id(f"<|{name}|>") for key, name in names.items()} | {"pad": 0}
    )
    # They rely on training to keep text out of the speech, and random weights have had none.
    barred = torch.full([llm.llama.vocab_size], -torch.inf)
    barred[llm.ats : llm.ate + 1] = barred[llm.eoa] = 0
    llm.llama.lm_head.register_forward_hook(lambda _, __, logits: logits + barred)
    return llm


def _token2wav(folder):
    """Their classes fix the published sizes, so the checkpoint's own are put in their place."""
    from flow import flow
    from utils import hift_util, tts_model_util

    saved = torch.load(folder / "flow/flow.pt")["model"]
    rows, text_width = saved["estimator.text_emb_layer.text_embed.weight"].shape
    width, depth = (
        saved["estimator.proj_out.weight"].shape[1],
        sum(name.endswith("to_q.bias") for name in saved),
    )
    sizes, dit = {"trans_dim": width, "depth": depth, "heads": width // 64}, flow.DiT
    settings = yaml.safe_load((folder / "flow/config.yaml").read_text().partition("\n")[2])
    # With 25 and 50, their rounding loses the last mel frame at some lengths.
    settings |= {"input_frame_rate": 1, "mel_framerate": 2}
    with patch.object(flow, "DiT", lambda **published: dit(**published | sizes)):
        network = flow.Flow(text_width, rows - 1, **settings).eval()
    network.load_state_dict(saved)

    channels = len(torch.load(folder / "hift/hift.pt")["conv_pre.bias"])
    pitch, generator = hift_util.ConvRNNF0Predictor, hift_util.HiFTGenerator
    hift_util.ConvRNNF0Predictor = lambda **published: pitch(**published | {"cond_channels": channels})
    hift_util.HiFTGenerator = lambda **published: generator(**published | {"base_channels": channels})
    tts_model_util.load_hift = partial(hift_util.HiFTInference, folder / "hift/hift.pt")
    return tts_model_util.Token2Wav(network, device="cpu")


def speaker(folder):
    plain_torchaudio()
    do_without("peft", "pkg_resources", "contractions", "hyperpyyaml", "utils.glm_g2p")
    import glmtts_inference as theirs
    import torchaudio
    import transformers
    from cosyvoice.cli import frontend

    _stay_on_the_cpu()
    encoder = theirs.yaml_util.load_quantize_encoder(str(folder / "speech_tokenizer"))
    tokenizer = _tokenizer(folder / "vq32k-phoneme-tokenizer")
    llm, token2wav = _llm(folder / "llm", tokenizer, encoder.config.quantize_vocab_size), _token2wav(folder)
    # This keeps the rules that WeTextProcessing brings compiled. They differ only in dropping interjections.
    frontend.ZhNormalizer = lambda normalizer=frontend.ZhNormalizer, **_: normalizer()
    with patch.object(theirs, "AutoTokenizer"):
        speech_tokenizer = theirs.SpeechTokenizer(encoder, transformers.WhisperFeatureExtractor(128))
        front, text_front = theirs.load_frontends(speech_tokenizer, frontend_dir=str(folder / "frontend"))
    front.tokenize_fn = lambda text: tokenizer.encode(text).ids
    torch.Tensor.multinomial = lambda odds, *_, **__: odds.argmax()  # This makes their sampler greedy.
    excitation = torch.randn(1, 400 * 480, 9, generator=torch.Generator().manual_seed(0))
    inference, vocoder = llm.inference, token2wav.vocoder

    def speak(request):
        def noise_like(tensor):
            """They get our noise: the flow's from the seed, and the vocoder's from a table."""
            _, length, width = tensor.shape
            if width == 80:
                return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(request["seed"]))
            return excitation[:, torch.arange(length) % excitation.shape[1], :width]

        def limited(text_len, **inputs):
            ratio = (request["max_new_tokens"] + 0.5) / int(text_len)
            return inference(text_len=text_len, max_token_text_ratio=ratio, **inputs)

        torchaudio.load = lambda _: (torch.from_numpy(sample_of(request))[None], 24_000)
        tokens, mels = front._extract_speech_token([""]), front._extract_speech_feat("")
        # Omnibus does not speak the rest of the reference's last token, which is up to two mel frames.
        token2wav.vocoder = lambda made: vocoder(made[..., 2 * tokens.shape[1] - mels.shape[1] :])
        llm.inference = limited
        transcript = text_front.text_normalize(request["ref_text"])
        cache = {
            "cache_text": [transcript],
            "cache_text_token": [front._extract_text_token(f"{transcript} ")],
        }
        cache |= {"cache_speech_token": tokens.tolist(), "use_cache": True}
        text, embedding = ["", text_front.text_normalize(request["input"])], front._extract_spk_embedding("")
        with patch.object(torch, "randn_like", noise_like):
            networks = front, text_front, llm, token2wav
            return theirs.generate_long(
                *networks, text, cache, "cpu", embedding, flow_prompt_token=tokens, speech_feat=mels
            )[0]

    def speak_in_their_folder(request):
        with chdir(Path(theirs.__file__).parent):  # A list of replacements is read from there.
            return speak(request)

    return one_by_one(speak_in_their_folder), "zai-org/GLM-TTS"
