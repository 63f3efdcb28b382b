from importlib.metadata import version

import torch
from safetensors.torch import load_file

from tests.parity.loading import check_layout, do_without


def speaker(folder):
    do_without("torchaudio")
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
