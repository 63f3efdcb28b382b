"""Runs Covo-Audio's parts in free libraries, since its own code is licensed only for academic use.

The LM is transformers', the DiT's layers are diffusers' and transformers', the solver is torchdiffeq 0.2.5's,
and the vocoder is that of bigvgan 2.4.1. How they are joined is our own reading, so that is unproven.
"""

import json
from functools import partial

import numpy as np
import torch
import transformers
from diffusers.models.attention import FeedForward
from diffusers.models.embeddings import TimestepEmbedding, get_timestep_embedding
from diffusers.models.normalization import AdaLayerNorm, AdaLayerNormZero
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import gelu, layer_norm, pad
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

from tests.parity.loading import do_without, one_by_one


def under(saved, prefix):
    return {name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)}


def load_vocoder(sizes, saved):
    """Every convolution but the first is made causal, by moving its padding to the left."""
    do_without("matplotlib", "bigvgan.meldataset")
    from bigvgan.bigvgan import AttrDict, BigVGAN

    vocoder = BigVGAN(AttrDict(sizes | {"num_mels": sizes["latent_dim"]}))
    vocoder.load_state_dict({name: saved[name] for name in saved if not name.startswith("audio_encoder.")})
    for layer in vocoder.modules():
        if isinstance(layer, nn.ConvTranspose1d):
            layer.padding = (0,)
            layer.register_forward_hook(lambda layer, _, output: output[..., : -layer.stride[0]])
        elif isinstance(layer, nn.Conv1d) and layer is not vocoder.conv_pre:
            span, layer.padding = 2 * layer.padding[0], (0,)
            layer.register_forward_pre_hook(lambda _, inputs, span=span: pad(inputs[0], (span, 0)))
    return vocoder


class Flow:
    def __init__(self, sizes, saved):
        def load(module, **parts):
            """Each keyword is a part of the module, and its value is that part's name in the checkpoint."""
            for part, name in parts.items():
                module.get_submodule(part).load_state_dict(self.take(name))
            return module

        self.saved, stack, latent = saved, sizes["transformer"], sizes["z_dim"]
        width, heads, small = stack["hidden_size"], stack["num_heads"], sizes["token_input_dim"]
        self.plain = {
            "token_embedding": nn.Embedding(sizes["token_vocab_size"], small),
            "token_proj.0": nn.Linear(small, width),
            "token_proj.1": nn.ConvTranspose1d(width, width, 8, stride=4, padding=2),
            "cond_proj": nn.Linear(width + sizes["spkr_embed_dim"], width),
            "transformer_input_proj": nn.Linear(width + 2 * latent, width),
            "conv_embed.conv": nn.Conv1d(width, width, 31, padding=15, groups=16),
            "output_layer.linear": nn.Linear(width, latent),
        }
        for name, module in self.plain.items():
            module.load_state_dict(self.take(name))
        self.time = load(
            TimestepEmbedding(256, width), linear_1="time_embedder.mlp.0", linear_2="time_embedder.mlp.2"
        )
        self.norm = load(
            AdaLayerNorm(width, norm_eps=1e-6, chunk_dim=1), linear="output_layer.adaLN_modulation.1"
        )
        config = transformers.LlamaConfig(
            hidden_size=width, num_attention_heads=heads, rope_theta=50_000, attn_implementation="sdpa"
        )
        self.rotary, self.blocks = LlamaRotaryEmbedding(config), []
        for name in (f"blocks.{n}" for n in range(stack["num_layers"])):
            attention = LlamaAttention(config, 0)
            attention.o_proj, attention.is_causal = nn.Linear(width, width), False
            load(attention, **{f"{part}_proj": f"{name}.attn.{part}_proj" for part in "qkvo"})
            self.take(f"{name}.attn.rotary")
            mlp = FeedForward(width, inner_dim=stack["ffn_hidden_size"], activation_fn="gelu-approximate")
            load(mlp, **{"net.0.proj": f"{name}.ffn.fc1", "net.2": f"{name}.ffn.fc2"})
            self.blocks.append(
                (load(AdaLayerNormZero(width), linear=f"{name}.modulation_layer.1"), attention, mlp)
            )
        assert not self.saved, list(self.saved)

    def take(self, name):
        return {part: self.saved.pop(f"{name}.{part}") for part in under(self.saved, f"{name}.")}

    def encode(self, codes):
        plain = self.plain
        return plain["token_proj.1"](plain["token_proj.0"](plain["token_embedding"](codes)).mT).mT

    def velocity(self, encoded, known, speaker, guidance, time, latents):
        plain, waves = self.plain, get_timestep_embedding(time[None], 256, True, 0)
        condition = plain["cond_proj"](torch.cat([self.time(waves), speaker], 1))
        rows = [torch.cat([codes, known, latents], 2) for codes in (encoded, 0 * encoded)]
        hidden = plain["transformer_input_proj"](torch.cat(rows))
        hidden = hidden + gelu(plain["conv_embed.conv"](hidden.mT)).mT
        angles = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
        for norm, attention, mlp in self.blocks:
            normed, gate, shift, scale, mlp_gate = norm(hidden, emb=condition)
            hidden = hidden + gate * attention(normed, angles, None)[0]
            hidden = hidden + mlp_gate * mlp(
                layer_norm(hidden, hidden.shape[2:], eps=1e-6) * (1 + scale) + shift
            )
        guided, free = plain["output_layer.linear"](self.norm(hidden, temb=condition)).chunk(2)
        return guided + guidance * (guided - free)


def speaker(folder):
    from torchdiffeq import odeint

    extras = folder / "token2wav"
    config, decoder = (json.loads((part / "config.json").read_text()) for part in (folder, extras))
    with transformers.initialization.no_init_weights():
        lm = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**config["llm_config"])).eval()
    lm.load_state_dict(under(load_file(folder / "model.safetensors"), "llm."))
    tokenizer, first_code = transformers.Qwen2Tokenizer.from_pretrained(folder), config["audio_token_index"]
    saved = torch.load(extras / "model.pt")["model"]
    flow = Flow(decoder["model"]["token2latent"], under(saved, "token2latent."))
    vocoder = load_vocoder(decoder["model"]["wavegan"], under(saved, "wavegan."))
    mean, variance = torch.from_numpy(np.load(extras / "global_mean_var.npy")).chunk(2, 1)

    def speak(request):
        turns = {"system": (extras / "system_prompt.txt").read_text().strip(), "user": request["input"]}
        chat = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns.items())
        tokens = lm.generate(
            tokenizer(chat + "<|im_start|>assistant\n", return_tensors="pt").input_ids,
            eos_token_id=tokenizer.convert_tokens_to_ids("<|im_end|>"),
            repetition_penalty=request.get("extra_params", {}).get("repetition_penalty", 1.1),
            min_new_tokens=6,
            max_new_tokens=2048,
            stopping_criteria=[lambda ids, *_: (ids >= first_code).sum(1) >= request["max_new_tokens"]],
        )
        voice = request.get("voice", "default").replace("default", "prompt")
        codes, known, embedding = (
            torch.from_numpy(np.load(extras / voice / f"{name}.npy"))
            for name in ("prompt_token", "prompt_latent", "speaker_embed")
        )
        encoded = flow.encode(torch.cat([codes, tokens[tokens >= first_code][None] - first_code], 1))
        padded = pad(known, (0, 0, 0, encoded.shape[1] - known.shape[1]))
        noise = torch.randn(padded.shape, generator=torch.Generator().manual_seed(request["seed"]))
        velocity = partial(flow.velocity, encoded, padded, embedding, decoder["inference"]["cfg_alpha"])
        times = torch.linspace(0, 1, decoder["inference"]["s_steps"])
        latents = odeint(velocity, noise, times, method="midpoint")[-1, :, known.shape[1] :]
        return vocoder((mean + latents * variance.sqrt()).mT)

    return one_by_one(speak), "diffusers, torchdiffeq and bigvgan"
