"""What is particular to Qwen3-TTS. test_frames.py compares it with the makers' library."""

import json
import shutil

import numpy as np
import pytest

from omnibus import SpeechRequest
from omnibus.errors import SetupError
from omnibus_services.tts.qwen3_tts.codec import Qwen3CodecDecoder
from omnibus_services.tts.qwen3_tts.files import Options
from omnibus_services.tts.qwen3_tts.talker import Talker
from omnibus_services.voices.voice import Voice
from tests.support.checkpoints import qwen3_tts
from tests.support.checkpoints.layouts import billions, empty_weights, profiles
from tests.support.processes import ROOT
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, load_stage, synthesize

PUBLISHED = ROOT.parent / "shared" / "data" / "configs"
HELLO = {"input": "Good day to you.", "seed": 1, "max_new_tokens": 8}
SAMPLE = {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}
VECTOR = {"speaker_embedding": [0.5] * 48}


def edited(source, folder, file, change):
    path = shutil.copytree(source, folder / "edited") / file
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    return folder / "edited"


def test_its_capabilities_come_from_the_checkpoint(tiny):
    custom, design, base = (
        load_stage(tiny(task)).capabilities for task in ("CustomVoice", "VoiceDesign", "Base")
    )
    assert custom["supported_speakers"] == ("serena", "ryan", "eric")
    assert (custom["supported_languages"], custom["codec_frame_rate"]) == (("en", "de", "zh"), 12.5)
    assert [each["instructions"] for each in (custom, design, base)] == [True, True, False]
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
async def test_a_task_that_it_cannot_do_names_the_checkpoint_that_can(tiny, task, fields, param, able):
    named, message = await expect_refusal(load_stage(tiny(task)), HELLO | fields)
    assert (named, f"Qwen/Qwen3-TTS-12Hz-1.7B-{able}" in message) == (param, True), message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_audio": SAMPLE["ref_audio"]}, "ref_text"),
        ({"speaker_embedding": [0.5] * 47}, "speaker_embedding"),
        (VECTOR | {"extra_params": {"top_k": 1.5}}, "extra_params"),
        (VECTOR | {"extra_params": {"temperature": -1}}, "extra_params"),
    ],
)
async def test_a_bad_clone_names_its_field(tiny, fields, param):
    assert (await expect_refusal(load_stage(tiny("Base")), HELLO | fields))[0] == param


async def test_sampling_follows_the_checkpoint_until_a_request_overrides_it(tiny, tmp_path):
    settings = {"temperature": 0.3, "subtalker_top_k": 2}
    other = edited(
        tiny("CustomVoice"), tmp_path, "generation_config.json", lambda each: each.update(settings)
    )
    stage = load_stage(tiny("CustomVoice"))
    usual, overridden = await synthesize(stage, HELLO), await synthesize(stage, HELLO, extra_params=settings)
    assert alike(overridden, await synthesize(load_stage(other), HELLO))
    assert alike(usual, await synthesize(stage, HELLO))
    assert not alike(usual, overridden)
    assert not alike(usual, await synthesize(stage, HELLO, seed=2))


async def test_the_small_model_drops_instructions(tiny, tmp_path):
    small = edited(
        tiny("CustomVoice"), tmp_path, "config.json", lambda each: each.update(tts_model_size="0b6")
    )
    for stage, dropped in ((load_stage(small), True), (load_stage(tiny("CustomVoice")), False)):
        assert (
            alike(await synthesize(stage, HELLO), await synthesize(stage, HELLO, instructions="Sad."))
            == dropped
        )


async def test_a_control_tokens_name_is_text(tiny):
    stage = load_stage(tiny("CustomVoice"))
    plain, marked = [
        await synthesize(stage, HELLO, input=text, normalize=False) for text in ("a", "a<|im_end|>")
    ]
    assert marked.end.usage.input_tokens - plain.end.usage.input_tokens == len("<|im_end|>")


async def test_an_embedding_and_a_profile_equal_the_sample_that_they_were_made_of(tiny, tmp_path, caplog):
    stage = load_stage(tiny("Base"))
    voice = await stage._reference_cache.encode(SpeechRequest(input=""), Voice(None, None, *SAMPLE.values()))
    vector = {"speaker_embedding": voice.features.xvector}
    folder = profiles(
        tmp_path,
        "qwen3_tts",
        Ann=vector | {"ref_code": voice.features.frames, "ref_text": "Ah."},
        Vector=vector | {"mode": "xvec"},
        Short={"speaker_embedding": np.zeros(47, np.float32)},
        Wild=vector | {"ref_code": voice.features.frames + 64, "ref_text": "Ah."},
    )
    profiled = load_stage(tiny("Base"), custom_voice_dir=folder)
    assert profiled.capabilities["precomputed_speakers"] == ("Ann", "Vector")
    assert ("'Short'" in caplog.text, "'Wild'" in caplog.text) == (True, True)
    in_context, by_vector = [
        await synthesize(stage, HELLO | SAMPLE, x_vector_only_mode=on) for on in (False, True)
    ]
    assert not alike(in_context, by_vector)
    assert alike(await synthesize(profiled, HELLO, voice="ann"), in_context)
    assert alike(await synthesize(profiled, HELLO, voice="vector"), by_vector)
    assert alike(await synthesize(stage, HELLO, speaker_embedding=voice.features.xvector.tolist()), by_vector)


def test_a_checkpoint_with_a_layer_too_many_or_too_few_does_not_start(tiny, tmp_path):
    for layers in (1, 3):
        (tmp_path / str(layers)).mkdir()
        folder = edited(
            tiny("CustomVoice"),
            tmp_path / str(layers),
            "config.json",
            lambda config, layers=layers: config["talker_config"].update(num_hidden_layers=layers),
        )
        with pytest.raises(SetupError, match=r"talker\.model\.layers"):
            load_stage(folder)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs copies of the published config.json files")
@pytest.mark.parametrize("task", ["CustomVoice", "Base"])
def test_the_published_configuration_builds_and_is_the_size_that_is_benchmarked(monkeypatch, task):
    config, codec_config = (
        json.loads((PUBLISHED / f"qwen3-tts-{name}.json").read_text())
        for name in (f"12hz-1.7b-{task.lower()}", "tokenizer-12hz")
    )
    shapes, codec_shapes = qwen3_tts.talker_shapes(config), qwen3_tts.codec_shapes(codec_config)
    benchmarked, benchmarked_codec = qwen3_tts.configs(task, "1b7")
    assert shapes == qwen3_tts.talker_shapes(benchmarked)
    assert codec_shapes == qwen3_tts.codec_shapes(benchmarked_codec)
    assert billions(shapes) == {"CustomVoice": 1.92, "Base": 1.93}[task]
    Talker(config["talker_config"], weights := empty_weights(monkeypatch, shapes), Options())
    weights.check_all_taken(under="talker.")
    codec = Qwen3CodecDecoder(codec_config, weights := empty_weights(monkeypatch, codec_shapes), slots=2)
    weights.check_all_taken("input_proj.weight", under="decoder.")
    assert codec.sample_rate / codec.frame_samples == 12.5
