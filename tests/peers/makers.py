"""Runs requests through a makers' library. It is started with the Python of that library's environment.

    python makers.py FAMILY CHECKPOINT REQUESTS.json RESULTS.npz

Each item of the JSON is a batch: a list of our requests, with a path for `ref_audio`.
"""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
import transformers  # noqa: F401 (it looks for the libraries below, and must not find their stand-ins)
from safetensors.torch import load_file


def check_layout(network, saved):
    """Both loaders leave a missing tensor random, and pass over one that they have no place for."""
    ours, theirs = (
        {name: tuple(tensor.shape) for name, tensor in state.items()} for state in (saved, network)
    )
    assert ours == theirs, set(ours.items()) ^ set(theirs.items())


def qwen3_tts(folder):
    from qwen_tts import Qwen3TTSModel

    model = Qwen3TTSModel.from_pretrained(str(folder), dtype=torch.float32)
    check_layout(model.model.state_dict(), load_file(folder / "model.safetensors"))
    codec = model.model.speech_tokenizer.model
    check_layout(codec.state_dict(), load_file(folder / "speech_tokenizer/model.safetensors"))

    def speak(batch):
        first, task = batch[0], model.model.tts_model_type
        settings = first.get("extra_params", {}) | {"max_new_tokens": first["max_new_tokens"] + 1}
        settings |= {
            "text": [request["input"] for request in batch],
            "language": first.get("language", "Auto"),
        }
        settings |= {key: first[key] for key in ("non_streaming_mode", "x_vector_only_mode") if key in first}
        if task == "base":
            return model.generate_voice_clone(
                ref_audio=first["ref_audio"], ref_text=first.get("ref_text"), **settings
            )[0]
        if task == "voice_design":
            return model.generate_voice_design(instruct=first["instructions"], **settings)[0]
        return model.generate_custom_voice(
            speaker=first["voice"], instruct=first.get("instructions"), **settings
        )[0]

    return speak, f"qwen-tts {version('qwen-tts')}"


def voxcpm2(folder):
    from voxcpm.model.voxcpm2 import VoxCPM2Model

    model = VoxCPM2Model.from_local(str(folder), optimize=False, device="cpu")
    saved = {
        f"audio_vae.{name}": tensor
        for name, tensor in torch.load(folder / "audiovae.pth")["state_dict"].items()
    }
    check_layout(model.state_dict(), saved | load_file(folder / "model.safetensors"))

    def speak_one(request):
        extra, style = request.get("extra_params", {}), request.get("instructions")
        settings = {"cfg_value": extra.get("cfg_value", 2.0), "max_len": request["max_new_tokens"]}
        mode = extra.get("mode") or ("continuation" if "ref_text" in request else "reference")
        if "ref_audio" in request and mode != "continuation":
            settings["reference_wav_path"] = request["ref_audio"]
        if mode != "reference":
            # The library joins the two texts as they are, and we put a space between.
            settings |= {"prompt_wav_path": request["ref_audio"], "prompt_text": request["ref_text"] + " "}
        torch.manual_seed(request["seed"])
        return model.generate(f"({style}){request['input']}" if style else request["input"], **settings)[
            0
        ].numpy()

    return lambda batch: [speak_one(request) for request in batch], f"voxcpm {version('voxcpm')}"


def main(family, folder, requests, results):
    for unused in ("torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"):
        sys.modules[unused] = MagicMock()  # both import it, for other models than these
    speak, library = {"qwen3_tts": qwen3_tts, "voxcpm2": voxcpm2}[family](Path(folder))
    sounds, seconds = [], []
    for batch in json.loads(Path(requests).read_text()):
        started = time.perf_counter()
        sounds += speak(batch)
        seconds.append(time.perf_counter() - started)
    library += f", torch {version('torch')}, transformers {version('transformers')}"
    np.savez(results, *sounds, seconds=seconds, library=library)


if __name__ == "__main__":
    main(*sys.argv[1:])
