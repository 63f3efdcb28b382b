"""Runs NVIDIA's speech decoder, prompts and codebook mask, as vLLM-Omni has them, with transformers' LM.

It needs transformers 5, and vllm-omni 0.32.0rc1 without its dependencies. The LM is transformers' Arcee,
which has the layers of Nemotron's dense model, with its own guidance. The sounds' codec is its XCodec.
"""

import json
import sys
import types
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file
from transformers.initialization import no_init_weights

from tests.parity.loading import do_without, one_by_one


def _their(module):
    """Import one of Audex's modules without the packages above it, which need vLLM."""
    if "audex" not in sys.modules:
        do_without("vllm")
        package = sys.modules["audex"] = types.ModuleType("audex")
        package.__path__ = [str(Path(find_spec("vllm_omni").origin).parent / "model_executor/models/audex")]
    return import_module(f"audex.{module}")


def _load(build, *files):
    with no_init_weights():
        model = build().eval()
    weights = {name: tensor.float() for file in files for name, tensor in load_file(file).items()}
    model.load_state_dict(weights, assign=True)
    return model


def _language_model(folder):
    own = folder / "checkpoint_folder_audiogen"
    config = json.loads((own / "config.json").read_text())
    shards = set(json.loads((own / "model.safetensors.index.json").read_text())["weight_map"].values())
    settings = hf.ArceeConfig(**config, rms_norm_eps=config["norm_eps"], bos_token_id=None, eos_token_id=None)
    model = _load(
        lambda: hf.ArceeForCausalLM(settings), *(folder / "checkpoint_folder_full" / s for s in shards)
    )
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_file=str(own / "tokenizer.json"))

    def generate(request, prompt, build_null, kind, steps, scale, temperature, processors=()):
        """Return the codes. Sampling is greedy only if the request says so."""
        extra, end = request.get("extra_params", {}), tokenizer.convert_tokens_to_ids(f"<{kind}gen_end>")
        tokens, null = (torch.tensor([tokenizer.encode(p)]) for p in (prompt, build_null(prompt, tokenizer)))
        temperature = extra.get("temperature", temperature)
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 80} if temperature else {}
        output = model.generate(
            tokens,
            negative_prompt_ids=null,
            guidance_scale=extra.get("cfg_scale", scale),
            logits_processor=hf.LogitsProcessorList(processors),
            max_new_tokens=steps,
            eos_token_id=end,
            pad_token_id=end,
            **sampling,
        )[0, tokens.shape[1] :]
        codes = output - tokenizer.convert_tokens_to_ids(f"<{kind}codec_0>")
        return codes[codes >= 0]

    return generate, tokenizer


def _speech(folder):
    (generate, _), prompts, theirs = _language_model(folder), _their("prompt"), _their("speech_decoder")
    own = folder / "audex_causal_speech_decoder"
    config = theirs.AudexCausalSpeechDecoderConfig.from_pretrained(own)
    decoder = _load(lambda: theirs.AudexCausalSpeechDecoderModel(config), own / "model.safetensors")

    def speak(request):
        prompt, frames = prompts.build_cond_prompt(request["input"]), request["max_new_tokens"]
        codes = generate(request, prompt, prompts.build_null_prompt, "speech", frames, 1, 0.1)
        session = decoder.create_session(chunk_frames=5, return_numpy=False)  # vLLM-Omni has this size.
        return torch.cat([chunk for _, chunk in [*session.push(codes[:, None].tolist()), *session.flush()]])

    return speak


def _sound(folder):
    (generate, tokenizer), prompts, tta = _language_model(folder), _their("prompt"), _their("tta")
    config = hf.XcodecConfig.from_pretrained(folder / "xcodec")
    codec = _load(lambda: hf.XcodecModel(config), folder / "xcodec/model.safetensors")
    phases, start, end = tta.build_tta_phase_token_ids(tokenizer)
    rules = {"phase_token_ids": phases, "start_tid": start, "end_tid": end, "start_in_prompt": True}

    def speak(request):
        prompt, output = prompts.build_tta_cond_prompt(request["input"]), []
        mask, length = tta.TTARVQPhaseMaskLogitsProcessor(None, "cpu", False), len(tokenizer.encode(prompt))
        added = [(0, types.SimpleNamespace(extra_args={"tta_rvq": rules}), None, output)]
        mask.update_state(types.SimpleNamespace(added=added, removed=(), moved=()))

        def in_turn(tokens, logits):
            output[:] = tokens[0, length:].tolist()
            return mask.apply(logits)

        steps = 4 * request["max_new_tokens"]
        codes = generate(request, prompt, prompts.build_tta_null_prompt, "audio", steps, 3, 1, [in_turn])
        return codec.decode((codes % tta.XCODEC1_CODEBOOK_SIZE).view(-1, 4).T[None]).audio_values

    return speak


def speaker(folder):
    speak = _sound(folder) if (folder / "xcodec").is_dir() else _speech(folder)
    return one_by_one(speak), f"vllm-omni {version('vllm-omni')}"
