"""Runs FunAudioLLM/CosyVoice at ace7c47, which must be on PYTHONPATH with its Matcha-TTS. It needs wetext."""

from functools import partial
from itertools import islice
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn.functional import pad

from tests.families.ming_tts.library import without_masks
from tests.parity.loading import do_without, one_by_one, plain_torchaudio, sample_of


def _networks(folder):
    """Build the networks as the published cosyvoice3.yaml does, at the tiny sizes."""
    import transformers
    from cosyvoice.flow.DiT.dit import DiT
    from cosyvoice.flow.flow import CausalMaskedDiffWithDiT
    from cosyvoice.flow.flow_matching import CausalConditionalCFM
    from cosyvoice.hifigan.f0_predictor import CausalConvRNNF0Predictor
    from cosyvoice.hifigan.generator import CausalHiFTGenerator
    from cosyvoice.llm.llm import CosyVoice3LM, Qwen2Encoder
    from cosyvoice.transformer.upsample_encoder import PreLookaheadLayer
    from cosyvoice.utils.common import ras_sampling

    backbone = transformers.Qwen2ForCausalLM(
        transformers.Qwen2Config.from_pretrained(folder / "CosyVoice-BlankEN")
    )
    without_masks(backbone)
    with patch.object(transformers.Qwen2ForCausalLM, "from_pretrained", lambda _: backbone):
        llm = CosyVoice3LM(48, 48, 300, Qwen2Encoder(""), ras_sampling)
    # Early on they bar every token that ends a speech when they run in vLLM, but only one when they do not.
    llm.speech_token_size = slice(300, None)
    solver = SimpleNamespace(
        sigma_min=1e-6, solver="euler", t_scheduler="cosine", training_cfg_rate=0.2, inference_cfg_rate=0.7
    )
    dit = DiT(dim=128, depth=2, heads=2, ff_mult=2, spk_dim=80, out_channels=80)
    flow = CausalMaskedDiffWithDiT(
        80,
        vocab_size=300,
        pre_lookahead_layer=PreLookaheadLayer(80, 128, 3),
        decoder=CausalConditionalCFM(240, solver, 1, 80, dit),
    )
    vocoder = CausalHiFTGenerator(
        base_channels=32,
        sampling_rate=24_000,
        upsample_rates=[8, 5, 3],
        upsample_kernel_sizes=[16, 11, 7],
        source_resblock_kernel_sizes=[7, 7, 11],
        source_resblock_dilation_sizes=[[1, 3, 5]] * 3,
        f0_predictor=CausalConvRNNF0Predictor(cond_channels=32),
    )
    # The reference gets the same noise as Omnibus.
    vocoder.m_source.l_sin_gen.sine_waves = torch.rand(
        1, 400 * 480, 9, generator=torch.Generator().manual_seed(0)
    )
    for name, network in (("llm", llm), ("flow", flow), ("hift", vocoder)):
        network.eval().load_state_dict(torch.load(folder / f"{name}.pt"))
    return llm, flow, vocoder


def speaker(folder):
    plain_torchaudio()
    do_without(
        "lightning",
        "hydra",
        "conformer",
        "matcha.models.components.decoder",
        "gdown",
        "wget",
        "matplotlib",
    )
    import torchaudio
    from cosyvoice.cli.frontend import CosyVoiceFrontEnd
    from cosyvoice.tokenizer.tokenizer import get_qwen_tokenizer
    from matcha.utils.audio import mel_spectrogram

    llm, flow, vocoder = _networks(folder)
    front = CosyVoiceFrontEnd(
        partial(get_qwen_tokenizer, str(folder / "CosyVoice-BlankEN"), True, "cosyvoice3"),
        partial(
            mel_spectrogram,
            n_fft=1920,
            num_mels=80,
            sampling_rate=24_000,
            hop_size=480,
            win_size=1920,
            fmin=0,
            fmax=None,
        ),
        str(folder / "campplus.onnx"),
        str(folder / "speech_tokenizer_v3.onnx"),
    )
    torchaudio.load = lambda request, **_: (torch.from_numpy(sample_of(request))[None], 24_000)
    # This makes the reference's own sampler greedy.
    torch.Tensor.multinomial = lambda odds, *_, **__: odds.argmax()
    # They look for a tag by its number in the published vocabulary.
    torch.Tensor.__contains__ = lambda *_: True

    def speak(request):
        told = (
            request["ref_text"]
            if "<|endofprompt|>" in request["ref_text"]
            else f"You are a helpful assistant.<|endofprompt|>{request['ref_text']}"
        )
        prepare = front.frontend_instruct2 if told.endswith("<|endofprompt|>") else front.frontend_zero_shot
        nothing = {"llm_prompt_speech_token": torch.zeros(1, 0, dtype=torch.int32)}
        nothing["llm_prompt_speech_token_len"] = torch.tensor([0])
        (text,) = front.text_normalize(request["input"], text_frontend=request.get("normalize", True))
        given = nothing | prepare(text, told, request, 24_000, "")

        def with_lengths(*names):
            return [given[name + suffix] for name in names for suffix in ("", "_len")]

        made = llm.inference(
            *with_lengths("text", "prompt_text", "llm_prompt_speech_token"), given["llm_embedding"]
        )
        tokens = torch.tensor([list(islice(made, request["max_new_tokens"]))])
        reference = *with_lengths("flow_prompt_speech_token", "prompt_speech_feat"), given["flow_embedding"]
        mels, _ = flow.inference(
            tokens, torch.tensor([tokens.shape[1]]), *reference, streaming=True, finalize=True
        )
        # Omnibus ends the mels as if zeros followed.
        return vocoder.inference(pad(mels, (0, 5)))[0][0, : 480 * mels.shape[2]]

    return one_by_one(speak), "FunAudioLLM/CosyVoice"
