"""Runs the local variant in mlx-audio, which leaves the reference's loudness to be normalised here."""

import json
from importlib.metadata import version

import mlx.core as mx
import numpy as np

from tests.parity.loading import mlx_weights, one_by_one, sample_of


def speaker(folder):
    from mlx_audio.tts.models.moss_tts import Model
    from transformers import PreTrainedTokenizerFast

    config = json.loads((folder / "config.json").read_text())
    model = Model(config | {"model_path": str(folder)})
    model.load_weights(mlx_weights(model, folder / "model.safetensors"))
    model.tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    model._ensure_audio_tokenizer().set_dtype(mx.float32)
    processor = model._processor()

    def speak(request):
        reference, greedy = None, {"text_temperature": 0, "audio_temperature": 0}
        if "ref_audio" in request:
            sound = sample_of(request)
            reference = [
                model.encode_reference_audio(sound * np.clip(0.1 / sound.std(), 10**-0.15, 10**0.15))
            ]
        turn = processor.build_user_message(
            request["input"], reference, request.get("instructions"), language=request.get("language")
        )
        prompt, frames = processor([[turn]])["input_ids"], request["max_new_tokens"]
        ((_, rows),) = model.generate_v15_local_ids(prompt, max_new_tokens=frames, **greedy)
        return model._decode_generated_audio([(0, rows)])[0].mean(1)

    return one_by_one(speak), f"mlx-audio {version('mlx-audio')}"
