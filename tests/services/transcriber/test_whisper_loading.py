"""The worker reads a checkpoint without transformers, and must read it as transformers does."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from omnibus.errors import SetupError
from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.transcriber.whisper.config import ModelConfig
from omnibus_services.transcriber.whisper.spectrogram import LogMelSpectrogram
from omnibus_services.transcriber.whisper.tokenizer import load_tokenizer
from omnibus_services.transcriber.whisper.transcription import api_language_name
from tests.support.recordings import said
from tests.support.sound import words_of
from tests.support.texts import EIGHT
from tests.support.transcribers import load_transcriber, run_transcriber

MODEL = "openai/whisper-tiny"


def link_checkpoint(folder, *but):
    for file in checkpoint_folder(MODEL).iterdir():
        if file.name not in but:
            (folder / file.name).symlink_to(file)
    return str(folder)


@pytest.mark.parametrize(("num_mels", "seconds"), [(80, 2), (128, 30)])
def test_the_spectrogram_equals_transformers(num_mels, seconds):
    samples = np.sin(np.arange(seconds * 16_000) ** 1.3 / 50).astype(np.float32)
    expected = transformers.WhisperFeatureExtractor(num_mels)(samples, sampling_rate=16_000).input_features
    actual = LogMelSpectrogram(num_mels, torch.device("cpu"))(samples, 1500)
    np.testing.assert_allclose(actual, expected[0], atol=1e-4)


def test_the_defaults_and_the_names_of_languages_equal_transformers():
    defaults = ModelConfig().model_dump()
    assert defaults == {name: getattr(transformers.WhisperConfig(), name) for name in defaults}
    assert {code: api_language_name(code) for code in LANGUAGES} == LANGUAGES


@pytest.mark.real_weights
@pytest.mark.parametrize("absent", [["tokenizer.json"], ["vocab.json", "merges.txt"]])
def test_either_form_of_the_tokenizer_equals_transformers(tmp_path, absent):
    link_checkpoint(tmp_path, *absent)
    tokenizer, text = load_tokenizer(tmp_path), "It's 42  Grüße,\n你好 🙂"
    expected = transformers.AutoTokenizer.from_pretrained(MODEL).encode(text, add_special_tokens=False)
    assert tokenizer.encode(text, add_special_tokens=False).ids == expected
    assert tokenizer.decode(expected) == text


@pytest.mark.real_weights
async def test_a_checkpoint_saved_again_in_shards_of_bfloat16_loads(tmp_path):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="50MB")
    transformers.WhisperProcessor.from_pretrained(MODEL).save_pretrained(tmp_path)
    transcript = await run_transcriber(load_transcriber.__wrapped__(str(tmp_path)), said(EIGHT[3]))
    assert words_of(transcript.text) == words_of(EIGHT[3])


@pytest.mark.real_weights
async def test_tied_embeddings_may_be_saved_under_the_name_of_the_head(tmp_path):
    tensors = load_file(checkpoint_folder(MODEL) / "model.safetensors")
    tensors["proj_out.weight"] = tensors.pop("model.decoder.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    stage = load_transcriber.__wrapped__(link_checkpoint(tmp_path, "model.safetensors"))
    assert words_of((await run_transcriber(stage, said(EIGHT[3]))).text) == words_of(EIGHT[3])


@pytest.mark.real_weights
@pytest.mark.parametrize(
    ("file", "key", "value", "says"),
    [
        ("generation_config.json", "no_timestamps_token_id", None, "too old"),
        ("generation_config.json", "lang_to_id", None, "too old"),
        ("config.json", "encoder_layers", 5, "lacks the tensors"),
        ("config.json", "decoder_layers", 3, "no place for"),
        ("config.json", "vocab_size", 51866, "other shapes"),
        ("config.json", "num_mel_bins", 128, "other shapes"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, file, key, value, says):
    settings = json.loads((checkpoint_folder(MODEL) / file).read_text()) | {key: value}
    (tmp_path / file).write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))
    with pytest.raises(SetupError, match=says):
        load_transcriber(link_checkpoint(tmp_path, file))


@pytest.mark.real_weights
def test_the_worker_imports_no_transformers():
    code = (
        "import sys; from tests.support.transcribers import load_transcriber; load_transcriber();"
        "print('transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
