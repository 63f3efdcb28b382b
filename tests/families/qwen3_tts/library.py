from importlib.metadata import version

import torch
from safetensors.torch import load_file

from tests.parity.loading import check_layout, do_without


def speaker(folder):
    do_without("torchaudio")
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
