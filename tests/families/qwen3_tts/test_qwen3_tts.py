"""These tests cover what is particular to Qwen3-TTS."""

import json

import numpy as np
import pytest

from omnibus.errors import SetupError
from omnibus_services.tts.qwen3_tts.codec import Qwen3CodecDecoder
from omnibus_services.tts.qwen3_tts.talker import Talker
from tests.families.qwen3_tts import checkpoint as qwen3_tts
from tests.support.checkpoints.layouts import billions, empty_weights, save_profiles
from tests.support.families import BY_NAME
from tests.support.published import published_file
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, synthesize
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import (
    build_utterance,
    copy_checkpoint,
    edit_json,
    encode_reference,
    fresh_stage,
    load_stage,
    tiny_checkpoint,
)

BASE, CUSTOM = BY_NAME["Base"], BY_NAME["CustomVoice"]
HELLO = {"input": "Good day to you.", "seed": 1, "max_new_tokens": 8}
SAMPLE = {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}
VECTOR = {"speaker_embedding": [0.5] * 48}


def load_edited(folder, file, change):
    """Load a copy of the CustomVoice checkpoint, with one of its JSON files changed."""
    edit_json((copy := copy_checkpoint(CUSTOM, folder)) / file, change)
    return load_stage(copy)


def test_its_capabilities_come_from_the_checkpoint():
    custom, design, base = (
        fresh_stage(BY_NAME[task]).capabilities for task in ("CustomVoice", "VoiceDesign", "Base")
    )
    assert custom["supported_speakers"] == ("serena", "ryan", "eric")
    assert (custom["supported_languages"], custom["codec_frame_rate"]) == (("en", "de", "zh"), 12.5)
    assert custom["instructions"]
    assert design["instructions"]
    assert not base["instructions"]
    assert [each["embedding_length"] for each in (custom, design, base)] == [None, None, 48]


@pytest.mark.parametrize(
    ("task", "fields", "param", "able"),
    [
        ("CustomVoice", {"task_type": "Base"} | SAMPLE, "task_type", "Base"),
        ("CustomVoice", {"task_type": "VoiceDesign", "instructions": "Old."}, "task_type", "VoiceDesign"),
        ("CustomVoice", SAMPLE, "ref_audio", "Base"),
        ("CustomVoice", VECTOR, "speaker_embedding", "Base"),
        ("CustomVoice", {"ref_text": "Ah."}, "ref_text", "Base"),
        ("VoiceDesign", {}, "instructions", "CustomVoice"),
        ("VoiceDesign", SAMPLE, "ref_audio", "Base"),
        ("Base", {}, "voice", "CustomVoice"),
        ("Base", {"task_type": "CustomVoice", "voice": "ryan"}, "task_type", "CustomVoice"),
    ],
)
async def test_a_task_that_it_cannot_do_names_the_checkpoint_that_can(task, fields, param, able):
    named, message = await expect_refusal(fresh_stage(BY_NAME[task]), HELLO | fields)
    assert named == param
    assert f"Qwen/Qwen3-TTS-12Hz-1.7B-{able}" in message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_audio": SAMPLE["ref_audio"]}, "ref_text"),
        ({"speaker_embedding": [0.5] * 47}, "speaker_embedding"),
        (VECTOR | {"extra_params": {"top_k": 1.5}}, "extra_params"),
        (VECTOR | {"extra_params": {"temperature": -1}}, "extra_params"),
    ],
)
async def test_a_bad_clone_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(BASE), HELLO | fields))[0] == param


async def test_sampling_follows_the_checkpoint_until_a_request_overrides_it(tmp_path):
    settings = {"temperature": 0.3, "subtalker_top_k": 2}
    other = load_edited(tmp_path, "generation_config.json", lambda config: config.update(settings))
    stage = fresh_stage(CUSTOM)
    usual, overridden = await synthesize(stage, HELLO), await synthesize(stage, HELLO, extra_params=settings)
    assert alike(overridden, await synthesize(other, HELLO))
    assert alike(usual, await synthesize(stage, HELLO))
    assert not alike(usual, overridden)
    assert not alike(usual, await synthesize(stage, HELLO, seed=2))


async def test_only_the_small_model_drops_instructions(tmp_path):
    small = load_edited(tmp_path, "config.json", lambda config: config.update(tts_model_size="0b6"))
    large, sad = fresh_stage(CUSTOM), HELLO | {"instructions": "Sad."}
    assert alike(await synthesize(small, HELLO), await synthesize(small, sad))
    assert not alike(await synthesize(large, HELLO), await synthesize(large, sad))


def test_the_frame_limit_of_a_segment_follows_from_its_text():
    adapter = adapter_of(fresh_stage(CUSTOM))
    assert build_utterance(adapter, input="Hi.").limit == 192
    assert build_utterance(adapter, input="Hi, and so on, sir.").limit == 12 * 19


async def test_a_speech_that_ends_by_itself_says_so():
    assert (await synthesize(fresh_stage(CUSTOM), input="Good day.", seed=1)).end.finish_reason == "stop"


async def test_a_control_tokens_name_is_text():
    stage = fresh_stage(CUSTOM)
    plain, marked = [
        await synthesize(stage, HELLO, input=text, normalize=False) for text in ("a", "a<|im_end|>")
    ]
    assert marked.end.usage.input_tokens - plain.end.usage.input_tokens == len("<|im_end|>")


async def test_an_embedding_and_a_profile_equal_the_sample_that_they_were_made_of(tmp_path, caplog):
    stage = fresh_stage(BASE)
    features = await encode_reference(stage, **SAMPLE)
    vector = {"speaker_embedding": features.xvector}
    folder = save_profiles(
        tmp_path,
        "qwen3_tts",
        Ann=vector | {"ref_code": features.frames, "ref_text": "Ah."},
        Vector=vector | {"mode": "xvec"},
        Short={"speaker_embedding": np.zeros(47, np.float32)},
        Wild=vector | {"ref_code": features.frames + 64, "ref_text": "Ah."},
    )
    profiled = load_stage(tiny_checkpoint(BASE), custom_voice_dir=folder)
    assert profiled.capabilities["precomputed_speakers"] == ("Ann", "Vector")
    assert "'Short'" in caplog.text
    assert "'Wild'" in caplog.text
    in_context, by_vector = [
        await synthesize(stage, HELLO | SAMPLE, x_vector_only_mode=on) for on in (False, True)
    ]
    assert not alike(in_context, by_vector)
    assert alike(await synthesize(profiled, HELLO, voice="ann"), in_context)
    assert alike(await synthesize(profiled, HELLO, voice="vector"), by_vector)
    assert alike(await synthesize(stage, HELLO, speaker_embedding=features.xvector.tolist()), by_vector)


@pytest.mark.parametrize("layers", [1, 3])
def test_a_checkpoint_with_a_layer_too_many_or_too_few_does_not_start(tmp_path, layers):
    with pytest.raises(SetupError, match=r"talker\.model\.layers"):
        load_edited(
            tmp_path, "config.json", lambda config: config["talker_config"].update(num_hidden_layers=layers)
        )


@pytest.mark.parametrize("task", ["CustomVoice", "Base"])
def test_the_published_configuration_builds_and_is_the_size_that_is_benchmarked(monkeypatch, task):
    config, codec_config = (
        json.loads(published_file(f"Qwen/{name}", "config.json", f"configs/{name.lower()}.json").read_text())
        for name in (f"Qwen3-TTS-12Hz-1.7B-{task}", "Qwen3-TTS-Tokenizer-12Hz")
    )
    shapes, codec_shapes = qwen3_tts.talker_shapes(config), qwen3_tts.codec_shapes(codec_config)
    benchmarked, benchmarked_codec = qwen3_tts.configs(task, "1b7")
    assert shapes == qwen3_tts.talker_shapes(benchmarked)
    assert codec_shapes == qwen3_tts.codec_shapes(benchmarked_codec)
    assert billions(shapes) == {"CustomVoice": 1.92, "Base": 1.93}[task]
    Talker(config["talker_config"], weights := empty_weights(monkeypatch, shapes), num_slots=2)
    weights.check_all_taken(under="talker.")
    codec = Qwen3CodecDecoder(codec_config, weights := empty_weights(monkeypatch, codec_shapes), slots=2)
    weights.check_all_taken("input_proj.weight", under="decoder.")
    assert codec.sample_rate / codec.frame_samples == 12.5
