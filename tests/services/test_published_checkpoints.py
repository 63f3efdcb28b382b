"""Each family loads its published configs at full size, on the meta device, and runs a step there.

The tensors are those of the tests' own layouts. Where the fingerprint of a published file's header is known,
it proves that they have the published names and shapes.
"""

import hashlib
import json
import shutil
from dataclasses import replace

import diffusers
import pytest
import torch
import transformers

from omnibus import ChatRequest, Client
from omnibus_services.audio_diffusion.stable_audio.adapter import StableAudioAdapter
from omnibus_services.engine.loading.device import Placement
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker import chat_engine
from omnibus_services.thinker.llama import adapter as chat_adapter
from tests.families.voxtral_tts import checkpoint as voxtral_tts
from tests.support import hyperclovax
from tests.support.checkpoints import tiny_chat, tiny_diffusion
from tests.support.checkpoints.layouts import empty_weights, hollow_out_checkpoints
from tests.support.engines import run_blank_passes
from tests.support.families import BY_NAME, PUBLISHED
from tests.support.published import published_copy
from tests.support.tts_stages import load_on_meta, step_on_meta

META = Placement(torch.device("meta"), torch.bfloat16, graphs=True)


def read_published(name):
    return json.loads(published_copy(f"published/{name}").read_text())


def header_hashes(tensors, dtype):
    """Hash the tensors' names, dtypes and shapes, in both of the forms that the fingerprints take."""
    rows = [
        (name, dtype if tensor.is_floating_point() else "I32", list(map(str, tensor.shape)))
        for name, tensor in sorted(tensors.items())
    ]
    headers = (
        "\n".join(between.join([name, kind, by.join(shape)]) for name, kind, shape in rows)
        for between, by in ("|x", "\t,")
    )
    return [hashlib.sha256(header.encode()).hexdigest() for header in headers]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_speech_model_loads_and_steps_and_has_the_published_tensors(monkeypatch, tmp_path, name):
    kind, published = BY_NAME[name], PUBLISHED[name]
    configs = {file: published_copy(copy) for file, copy in published.configs.items()}
    fingerprints = published.fingerprints and read_published(f"{kind.family}/header_fingerprints.json")
    if "params.json" in configs:  # Each voice that it lists has a file.
        voices = read_published("voxtral-tts/params.json")["multimodal"]["audio_tokenizer_args"]["voice"]
        monkeypatch.setattr(voxtral_tts, "VOICES", dict.fromkeys(voices, 5))
    files = hollow_out_checkpoints(monkeypatch)
    folder = kind.build(tmp_path, size=published.size)
    for file, copy in configs.items():
        shutil.copyfile(copy, folder / file)

    adapter = load_on_meta(folder, graphs=True, max_batch=4, cache_megabytes=1e4)
    assert len(step_on_meta(adapter, kind)) == 3
    assert adapter.engine.sample_rate == kind.sample_rate
    assert adapter.capabilities.codec_frame_rate == kind.frame_rate
    for file, (key, dtype) in published.fingerprints.items():
        # A pickle also holds attention masks, which the fingerprints leave out.
        tensors = {name: tensor for name, tensor in files[folder / file].items() if "causal_mask" not in name}
        assert len(tensors) == fingerprints[key]["tensors"]
        assert sum(tensor.numel() for tensor in tensors.values()) == fingerprints[key]["parameters"]
        assert dtype is None or fingerprints[key]["header_sha256"] in header_hashes(tensors, dtype)


def test_stable_audio_loads_and_steps():
    transformer, scheduler = (
        read_published(f"stable-audio/{name}")
        for name in ("transformer/config.json", "scheduler/scheduler_config.json")
    )
    with torch.device("meta"):
        text_config = transformers.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12)
        networks = {
            "vae": diffusers.AutoencoderOobleck(),
            "text_encoder": transformers.T5EncoderModel(text_config),
            "projection_model": diffusers.StableAudioProjectionModel(768, 768, 0, 512),
            "transformer": diffusers.StableAudioDiTModel.from_config(transformer),
        }
        latents, context, timing = torch.empty(2, 64, 1024), torch.empty(2, 130, 768), torch.empty(2, 1, 1536)
    pipeline = diffusers.StableAudioPipeline(
        tokenizer=tiny_diffusion.t5_tokenizer(128),
        scheduler=diffusers.CosineDPMSolverMultistepScheduler.from_config(scheduler),
        **networks,
    )
    adapter = StableAudioAdapter(pipeline, replace(META, graphs=False), max_batch=2)
    assert round(adapter.capabilities.max_seconds, 2) == 47.55
    assert torch.empty(adapter._latent_shape).shape[1:] == latents.shape[1:]
    network = adapter._transformer
    assert network.step(latents, latents[:, 0, 0], *network.condition(context, timing)).shape == latents.shape


def test_a_chat_model_loads_with_its_template_and_its_sampling_defaults(monkeypatch, tmp_path):
    published = published_copy("published/qwen2.5")
    folder = tiny_chat.checkpoint(tmp_path, "qwen2")
    shutil.copytree(published, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    empty_weights(monkeypatch, {name: tensor.shape for name, tensor in reference.named_parameters()})
    monkeypatch.setattr(chat_engine, "choose_placement", lambda *_, **__: META)
    monkeypatch.setattr(chat_adapter.ChatModel, "warm_up", lambda _: None)  # It reads the tokens' values.
    model = chat_adapter.load(ModelSpec("model", str(folder), options={"cache_megabytes": 1e4}))
    assert (model.engine.context, model.engine.vocab_size) == (32_768, 151_936)
    request = ChatRequest.parse({"messages": [tiny_chat.ASK], "tools": tiny_chat.TOOLS})
    assert model.template.render(request).endswith("Oslo?<|im_end|>\n<|im_start|>assistant\n")
    assert (model.capabilities["tools"], model._defaults["top_k"]) == (True, 20)
    assert run_blank_passes(model.engine, [5, 300]).shape == (2, 2)


async def test_hyperclovax_answers_with_its_published_template_and_processor(tmp_path):
    """The thinker's own tests load the published config and tensor names."""
    published = published_copy("published/hyperclovax")
    folder = shutil.copytree(hyperclovax.build_checkpoint("usual"), tmp_path / "copy")
    shutil.copytree(published, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    stage = family_of(str(folder)).load(ModelSpec("model", str(folder), "cpu", stage="thinker"), Client())
    media = hyperclovax.chat_fields(hyperclovax.IMAGE, hyperclovax.AUDIO, "Hm?", max_tokens=2)
    assert '"type": "image/jpeg"' in hyperclovax.model_of(stage).render(ChatRequest.parse(media))
    *_, end = await hyperclovax.answer(stage, media)
    assert end.usage.input_tokens > 729  # An image's codes alone are this many.
