"""These tests cover what is particular to MOSS-TTS."""

import json

import numpy as np
import pytest

from omnibus.errors import SetupError
from omnibus.protocol.requests.speech import SpokenText
from omnibus_services.engine.runner.speech_engine import SpeechEngine
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.moss_tts import text as rules
from omnibus_services.tts.moss_tts.files import variant_of
from tests.parity.recorded import distance_from_recording
from tests.support.families import BY_NAME, CASES
from tests.support.speaking import alike, expect_refusal, synthesize, watch
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import (
    copy_checkpoint,
    fresh_stage,
    load_stage,
    prompt_of,
    short_request,
    tiny_checkpoint,
    voice_fields,
)

DELAY, LOCAL = BY_NAME["MOSS delay"], BY_NAME["MOSS local"]
TTSD, VOICES, SOUNDS = (BY_NAME[f"MOSS {name}"] for name in ("TTSD", "VoiceGenerator", "SoundEffect"))
HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"task_type": "Base"}, "ref_audio"),
        ({"task_type": "VoiceDesign"}, "instructions"),
        ({"speaker_embedding": [0.0]}, "speaker_embedding"),
    ],
)
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(LOCAL), HELLO | fields))[0] == param


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        (DELAY, {"ref_audio_2": b"RIFF"}, "ref_audio_2"),
        (TTSD, {"ref_audio": None, "ref_text": None}, "ref_audio"),
        (TTSD, {"ref_audio_2": b"not a sound"}, "ref_audio_2"),
        (TTSD, {"emo_audio": b"RIFF"}, "emo_audio"),
        (VOICES, {}, "instructions"),
        (VOICES, {"instructions": "[Old.]"}, "instructions"),
        (VOICES, {"instructions": "Old.", "input": ""}, "input"),
        (VOICES, {"instructions": "Old.", "ref_audio": b"RIFF"}, "ref_audio"),
        (VOICES, {"instructions": "Old.", "task_type": "Base"}, "task_type"),
        (SOUNDS, {"ambient_sound": " "}, "ambient_sound"),
        (SOUNDS, {"ambient_sound": "Zq. " * 1000}, "ambient_sound"),
        (SOUNDS, {"duration_seconds": 200}, "duration_seconds"),
        (SOUNDS, {"input": "Zq. " * 2000}, "input"),
    ],
    ids=lambda value: getattr(value, "name", str(value)[:30]),
)
async def test_each_tuned_model_has_its_own_rules(kind, fields, param):
    assert (await expect_refusal(fresh_stage(kind), short_request(kind, **fields)))[0] == param


@pytest.mark.parametrize(
    ("folder", "options", "variant"),
    [
        ("ttsd/MOSS-TTS-v1.5", {}, None),
        ("moss_tts_delay", {}, None),
        ("MossTTSDelay", {"variant": "tts"}, "tts"),
        ("my-moss-ttsd", {}, "ttsd"),
        ("models--OpenMOSS-Team--MOSS-SoundEffect/snapshots/0a1b", {}, "sound-effect"),
        ("MOSS-SoundEffect", {"variant": "voice-generator"}, "voice-generator"),
    ],
)
def test_a_folder_of_sixteen_codebooks_is_known_by_its_name_or_an_option(tmp_path, folder, options, variant):
    (path := tmp_path / folder).mkdir(parents=True)
    (path / "config.json").write_text(json.dumps({"model_type": "moss_tts_delay", "n_vq": 16}))
    spec = ModelSpec("model", str(path), options=options)
    if variant:
        assert variant_of(spec) == variant
    else:
        with pytest.raises(SetupError, match="option `variant`"):
            variant_of(spec)


async def test_a_dialogue_starts_with_the_first_speaker_and_follows_the_second_clip():
    stage, request = fresh_stage(TTSD, ends=False), short_request(TTSD)
    assert prompt_of(stage, input="Hi.") == prompt_of(stage, input="[S1]Hi.")
    short, full = [
        await synthesize(stage, request, input=f"[{tag}]Hi.", language="en") for tag in ("2", "S2")
    ]
    assert alike(short, full)
    one, other = [
        await synthesize(stage, request, ref_audio_2=voice_fields(TTSD, n)["ref_audio"]) for n in (0, 1)
    ]
    assert not alike(one, other)


async def test_a_designed_voice_continues_its_opening_as_if_the_text_were_one(monkeypatch):
    stage, outputs = fresh_stage(VOICES, ends=False), watch(monkeypatch, SpeechEngine, "_add_output")
    request = {"instructions": "Old.", "extra_params": {"temperature": 0}}
    await synthesize(stage, request, input="Good day. Go on.", max_new_tokens=12)
    frames = np.array(outputs[-1][1].frames)
    for count in (2, 8):  # These are fewer and more frames than there are codebooks.
        opening = SpokenText(text="Good day.", frames=frames[:count], model=adapter_of(stage).served_name)
        await synthesize(
            stage, request, input="Go on.", max_new_tokens=12 - count, opening=[opening.model_dump()]
        )
        np.testing.assert_array_equal(outputs[-1][1].frames, frames[count:])


async def test_a_sound_is_made_once_and_aims_at_its_duration_or_else_its_limit():
    stage = fresh_stage(SOUNDS, ends=False)
    sound = await synthesize(stage, short_request(SOUNDS, input="Hi. " * 100))
    assert (sound.frames, sound.end.finish_reason) == (3, "length")
    timed, limited, free = (
        prompt_of(stage, input="", ambient_sound="Rain.", **fields)
        for fields in ({"duration_seconds": 2, "max_new_tokens": 99}, {"max_new_tokens": 25}, {})
    )
    assert timed == limited != free


@pytest.mark.parametrize(
    ("prepare", "text", "prepared"),
    [
        (rules.prepare_speech, "见https://a.cn/b--c 和 3 个 x.y--z!!", "见 https://a.cn/b--c 和3个 x.y--z！"),
        (rules.prepare_speech, "《书》——好…… [pause 1.5s]\u200b", "书。好。[pause 1.5s]"),
        (rules.prepare_dialogue, "[S1]好。哈哈。[S1] “对”、[S12]Ok,", "[S1]好，[笑]。对。[S12]Ok."),
        (rules.prepare_described_speech, 'So [sad]"long"?!（好）', "So long，好，"),
        (rules.prepare_description, "{a}低沉,mid-age", "低沉，mid，age"),
    ],
)
def test_text_is_prepared_by_each_models_rules(prepare, text, prepared):
    assert prepare(text) == prepared


def test_a_language_is_named_in_english_however_it_was_given():
    german, by_code, none = (
        prompt_of(fresh_stage(DELAY), HELLO, language=each) for each in ("german", "de-AT", "Auto")
    )
    assert german == by_code
    assert len(german) - len(none) == len("German") - len("None")


async def test_its_codec_may_lie_elsewhere_and_the_first_local_transformer_is_refused(tmp_path):
    folder = copy_checkpoint(LOCAL, tmp_path)
    codec = (folder / "audio_tokenizer").rename(tmp_path / "codec")
    speech = await synthesize(load_stage(folder, codec=str(codec)), CASES["MOSS local, a clone"][1])
    assert distance_from_recording(speech.samples, "MOSS local, a clone") < 1e-4
    (folder / "config.json").write_text(json.dumps({"model_type": "moss_tts_delay", "local_num_layers": 4}))
    with pytest.raises(SetupError, match=r"Local-Transformer-v1\.5"):
        load_stage(folder)


def test_a_lack_of_memory_at_the_start_is_not_blamed_on_the_files():
    with pytest.raises(SetupError, match=r"does not fit its device.*Lower max_batch"):
        load_stage(tiny_checkpoint(LOCAL), max_batch=2**40)


def test_a_context_beyond_the_models_is_refused():
    with pytest.raises(SetupError, match="is 2,049, and the model takes at most 2,048 tokens"):
        load_stage(tiny_checkpoint(LOCAL), max_batch=1, max_context=2049)
