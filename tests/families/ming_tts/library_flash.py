"""Runs the talker of inclusionAI/Ming at 3954fcb, which must be on PYTHONPATH.

It needs the packages that `library.py` lists, and inflect.
"""

import json
from itertools import islice
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from transformers import DynamicCache

from tests.families.ming_tts.library import caption_of, fix_reference_noise
from tests.parity.loading import do_without, one_by_one, plain_torchaudio, sample_of


class EagerGraph:
    """Stands for the CUDA graph of the backbone's step. A replay runs the call that was captured."""

    def __init__(self, backbone):
        self.backbone, self.output = backbone, SimpleNamespace()

    def capture(self):
        def remember(**inputs):
            self.inputs = inputs
            return self.output

        return patch.object(self.backbone, "forward", remember)

    def replay(self):
        self.output.last_hidden_state = self.backbone(**self.inputs).last_hidden_state


def speaker(folder):
    plain_torchaudio()
    do_without("flash_attn", "talker_tn.talker_tn")
    import modeling_bailing_talker as theirs
    import torchaudio
    from AudioVAE.modeling_audio_vae import AudioVAE, AudioVAEconfig
    from front.number_en import normalize_numbers
    from talker_tn.talker_pre_processor import TalkerPreProcessor
    from test_talker import Talker

    folder /= "talker"
    config = theirs.BailingTalkerConfig.from_pretrained(folder)
    config.name_or_path = folder
    model = theirs.BailingTalker2(config).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    model.latent_dim = config.flowmodel["in_channels"]
    with patch.object(AudioVAE, "post_init"):  # That method only initialises weights.
        vae = AudioVAE(AudioVAEconfig.from_pretrained(folder / "vae")).eval()
    vae.load_state_dict(load_file(folder / "vae/model.safetensors"))
    presets = json.loads((folder / "data/voice_name.json").read_text())
    fix_reference_noise()
    torchaudio.load = lambda path, **_: (torch.from_numpy(sample_of({"ref_audio": path}))[None], 44_100)
    theirs.StaticCache = lambda **_: DynamicCache()
    torch.cuda.CUDAGraph, torch.cuda.graph = lambda: EagerGraph(model.model), EagerGraph.capture
    times = theirs.get_epss_timesteps(config.steps, "cpu", torch.float32)

    def speak(request):
        rng = torch.Generator().manual_seed(request["seed"])

        def make_patch(hidden, history, *settings):
            noise = torch.randn(1, model.latent_dim, config.patch_size, generator=rng).mT
            latents = model.cfm.sample(hidden, history, noise, times, settings, torch.zeros(config.steps))
            return latents, model.aggregator(latents), model.stop_head(hidden[:, -1]).softmax(-1)

        model.sampler_pool = SimpleNamespace(execute=make_patch)
        model.model_graph_pool = SimpleNamespace(get=lambda: [None] * 5, put=lambda _: None)
        clip, transcript = request.get("ref_audio"), request.get("ref_text")
        if preset := presets.get(request.get("voice")):
            clip, transcript = str(folder / preset["prompt_wav_path"]), preset["prompt_text"]
        with patch.object(torch, "bfloat16", torch.float32):  # The clip is cast to that.
            latents, embedded, vectors = model.get_prompt_emb(clip, vae, use_spk_emb=True)
        if not request.get("instructions", "{").startswith("{"):  # This is vLLM-Omni's rule.
            request |= {"instructions": json.dumps({"风格": request["instructions"]})}
        patches = model.omni_audio_generation_func(
            "Please generate speech based on the following description.\n",
            TalkerPreProcessor()(normalize_numbers(request["input"])),
            vectors or [torch.zeros(model.spk_head.out_features)],
            caption_of(request, Talker),
            transcript,
            latents,
            embedded,
        )
        made = [latents for latents, _ in islice(patches, request["max_new_tokens"] // config.patch_size)]
        return vae.decode(torch.cat(made, 1))[0]

    return one_by_one(speak), "inclusionAI/Ming"
