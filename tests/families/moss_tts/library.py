"""Runs mlx-audio's models and codec. It does not normalise the reference's loudness, so that is done here."""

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
    processor, delays = model._processor(), config["model_type"] == "moss_tts_delay"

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
        # A trained model opens its answer with this token by itself, and ends it after one speech.
        if delays:
            opening = mx.array([[[config["audio_start_token_id"]] + [1024] * config["n_vq"]]])
            ((_, rows),) = model.generate_delay_pattern_ids(
                mx.concatenate([prompt, opening], 1), max_new_tokens=frames + config["n_vq"] - 1, **greedy
            )
            rows = rows[
                : [*rows[:, 0].tolist(), config["audio_end_token_id"]].index(config["audio_end_token_id"]) + 1
            ]
        else:
            ((_, rows),) = model.generate_v15_local_ids(prompt, max_new_tokens=frames, **greedy)
        return model._decode_generated_audio([(0, rows)])[0].mean(1)

    return one_by_one(speak), f"mlx-audio {version('mlx-audio')}"
