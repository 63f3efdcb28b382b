"""Runs OmniServe, the reference implementation of HyperCLOVAX, on tiny checkpoints.

Start it with the Python of its reference environment (docs/testing.md).

    python omniserve.py CHECKOUT_OF_OMNISERVE FOLDER [time]

FOLDER holds the checkpoints and `inputs.npz`, and gets `results.npz`. With `time`, it is one checkpoint.
"""

import io
import json
import sys
import time
import zipfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen


def import_reference(folder, name):
    """Import one module by itself, since the packages around it need servers."""
    sys.path.insert(0, str(CHECKOUT / folder))
    return import_module(name)


def load_vocoder(checkpoint, name):
    """Return the vocoder, and the row of its default speaker."""
    reference = import_reference("decoder/audio/codec/src/audiollm/decoder/unit_bigvgan", "modules.bigvgan")
    with zipfile.ZipFile(checkpoint / "decoder/audio" / name) as archive:
        model = reference.BigVGAN(reference.AttrDict(json.loads(archive.read("config.json")))).eval()
        model.load_state_dict(torch.load(io.BytesIO(archive.read("g_01")))["generator"])
        return model, archive.read("spk_list.txt").decode().split().index("fkms") if model.finetune else 0


def decode_speech(checkpoint, units, sample):
    sounds = import_reference("decoder/audio/codec/src/audiollm/utils", "audio_utils")
    for name in ("NCCosybigvganDecoder.mar", "NCZSCosybigvganDecoder.mar"):
        model, row = load_vocoder(checkpoint, name)
        h, speaker = model.h, torch.tensor([[row]])
        if not h.finetune:
            sound = torch.from_numpy(sounds.hpf_normalize(sample, h.sampling_rate, sounds.VOLUME_LEVEL))[None]
            sizes = h.n_fft, h.num_mels, h.sampling_rate, h.hop_size, h.win_size, h.fmin, h.fmax
            speaker = sounds.compute_mel_spectrogram(sound, *sizes)
        yield model.forward_with_spk_emb(torch.from_numpy(units)[None], speaker)[0][0, 0].numpy()


def load_image_pipeline(checkpoint):
    reference, folder = import_reference("decoder/vision/track_b", "pipeline"), checkpoint / "decoder/vision"

    def load_part(kind, name):
        network = kind(**json.loads((folder / name / "config.json").read_text())).eval()
        network.load_state_dict(load_file(folder / name / "diffusion_pytorch_model.safetensors"))
        return network

    return reference.VisionTokenToImagePipeline(
        load_part(reference.VisionTransformer, "transformer"),
        load_part(diffusers.AutoencoderKL, "vae"),
        diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
        load_part(reference.VisionTokenEmbedder, "token_embedder"),
        load_part(reference.VisionTransformer, "transformer2")
        if (folder / "transformer2").exists()
        else None,
    )


def load_weights(network, saved, prefix, unused=()):
    state = {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}
    missing, spare = network.load_state_dict(state, strict=False)
    assert not spare + [name for name in missing if not name.startswith(unused)]
    return network.eval()


def project(saved, name, hidden):
    return torch.nn.functional.linear(hidden, saved[f"model.{name}.weight"], saved[f"model.{name}.bias"])


def encode_audio(config, saved, recording):
    reference = import_reference("encoder/audio/track_b/app/model", "cosyvoice")
    tokenizer = reference.CosyvoiceEncoder(
        reference.ModelConfig(n_audio_state=128, n_audio_head=2, n_audio_layer=2)
    )
    tokenizer = load_weights(tokenizer, saved, "model.discrete_audio_model.")
    units = torch.cat([tokenizer(piece[None])[0] for piece in torch.from_numpy(recording).split(80 * 16_000)])

    # OmniServe wraps transformers' encoder, whose own mask for Qwen2-Audio is made like this.
    encoder = transformers.Qwen2AudioEncoder(transformers.Qwen2AudioEncoderConfig(**config["audio_config"]))
    encoder, vectors = load_weights(encoder, saved, "model.audio_model."), []
    for start in range(0, len(recording), 30 * 16_000):
        piece = recording[start : start + 30 * 16_000]
        mel = transformers.WhisperFeatureExtractor(128)(
            piece, sampling_rate=16_000, return_attention_mask=True, return_tensors="pt"
        )
        seen, kept = encoder._get_feat_extract_output_lengths(mel.attention_mask.sum())
        mask = torch.where(torch.arange(1500) < seen, 0, -torch.inf).expand(1, 1, 1500, 1500)
        vectors.append(encoder(mel.input_features, attention_mask=mask).last_hidden_state[0, :kept])
    inner = torch.nn.functional.gelu(project(saved, "audio_projector.fc1", torch.cat(vectors)))
    return units.numpy(), project(saved, "audio_projector.fc2", inner).numpy()


def encode_image(checkpoint, config, saved, pixels):
    # OmniServe imports torchvision only for a resize that is not needed here.
    sys.modules["torchvision"] = sys.modules["torchvision.transforms"] = MagicMock()
    reference, picture = (
        import_reference("encoder/vision/track_b/app/model", "ta_tok"),
        Image.fromarray(pixels),
    )
    siglip = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 16}
    transformers.SiglipConfig(vision_config=siglip | {"image_size": 384, "patch_size": 14}).save_pretrained(
        FOLDER / "siglip"
    )
    quantizer = {"name": "simvq", "args": {"codebook_size": 64, "l2_normalized": True, "stochastic": True}}
    bottleneck = {"name": "bottleneck", "args": {"bottleneck_dim": 24, "regularizer": quantizer}}
    tokenizer = reference.TextAlignedTokenizer(bottleneck, teacher=str(FOLDER / "siglip"))
    tokenizer = load_weights(
        tokenizer, saved, "model.discrete_vision_model.", ("decode", "bottleneck.out_linear")
    )
    # Since the transformers that OmniServe pins, only this outer class gives the hidden states.
    outer = transformers.SiglipVisionModel(tokenizer.encoder.config).eval()
    outer.vision_model, tokenizer.encoder = tokenizer.encoder, outer
    tokenizer.set_vq_eval_deterministic()
    square = (
        torch.from_numpy(np.array(picture.resize((384, 384), Image.BICUBIC))).permute(2, 0, 1)[None] / 255
    )

    encoder = qwen.Qwen2_5_VisionTransformerPretrainedModel(
        qwen.Qwen2_5_VLVisionConfig(**config["vision_config"])
    )
    patched = transformers.Qwen2VLImageProcessor.from_pretrained(checkpoint)(picture, return_tensors="pt")
    vectors = load_weights(encoder, saved, "model.vision_model.")(
        patched.pixel_values, patched.image_grid_thw
    )
    return tokenizer.encode(square)["bottleneck_rep"][0].numpy(), project(
        saved, "mm_projector", vectors
    ).numpy()


@torch.no_grad()
def main():
    inputs, results = np.load(FOLDER / "inputs.npz"), {}
    for name in ("usual", "other"):
        results[f"{name} fixed"], results[f"{name} cloned"] = decode_speech(
            FOLDER / name, inputs["units"], inputs["sample"]
        )
        for guidance in (0, 0.75):
            pipeline = load_image_pipeline(FOLDER / name)
            (picture,) = pipeline(
                inputs["codes"], 48, 80, 7, guidance, torch.Generator().manual_seed(3)
            ).images
            results[f"{name} picture {guidance}"] = np.array(picture)
    checkpoint = FOLDER / "usual"
    config, saved = (
        json.loads((checkpoint / "config.json").read_text()),
        load_file(checkpoint / "model.safetensors"),
    )
    for name in ("short", "long"):
        results[f"{name} units"], results[f"{name} vectors"] = encode_audio(config, saved, inputs[name])
    results["seen codes"], results["seen vectors"] = encode_image(checkpoint, config, saved, inputs["pixels"])
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "diffusers"))
    np.savez(FOLDER / "results.npz", **results, library=libraries)


@torch.no_grad()
def measure():
    def seconds(work, *inputs):
        started = time.perf_counter(), time.process_time()
        work(*inputs)
        return time.perf_counter() - started[0], time.process_time() - started[1]

    model, _ = load_vocoder(FOLDER, "NCCosybigvganDecoder.mar")
    passes = [
        seconds(model.forward_with_spk_emb, torch.arange(n)[None], torch.tensor([[0]])) for n in (4, 300)
    ]
    pipeline, steps = load_image_pipeline(FOLDER), []
    for side in (8, 96):
        places = pipeline._prepare_img_ids(1, side, side, "cpu", torch.float32)
        inputs = torch.randn(1, side**2, 16 + 1536), places, torch.ones(1), torch.randn(1, 1536)
        steps.append(seconds(pipeline.transformer, *inputs)[0])
    print(json.dumps({"pass": passes[1][0], "pass on the processor": passes[1][1], "step": steps[1]}))


if __name__ == "__main__":
    CHECKOUT, FOLDER = map(Path, sys.argv[1:3])
    measure() if sys.argv[3:] else main()
