"""What is particular to Audex: its prompts and guidance, its decoder's memory, and its sounds."""

import asyncio
import shutil
import signal
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch

from omnibus import Audio, Client, SpeechRequest
from omnibus.errors import OmnibusError, SetupError
from omnibus_deploy.cli.check import check
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.model_runner import DecodeRunner
from omnibus_services.registry import family_of
from omnibus_services.runtime.jobs import Listener
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.audex.codec import SpeechDecoder
from omnibus_services.tts.audex.files import REPOSITORY
from omnibus_services.tts.audex.tta.files import Options
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.voices.voice import Voice
from tests.families.audex.checkpoint import DECODER, FULL, LM, SHARD
from tests.parity.recorded import distance_from_recording
from tests.support.families import BY_NAME, CASES, each_kind
from tests.support.hub import hub
from tests.support.processes import Site, fork_omnibus, sync_http
from tests.support.sound import read_wav
from tests.support.speaking import alike, difference, expect_refusal, synthesize, watch
from tests.support.texts import EIGHT
from tests.support.triton_kernels import kernels_on, with_all_kernels
from tests.support.tts_internals import adapter_of, hold_until_all_arrive, tokenizer_of
from tests.support.tts_stages import (
    build_utterance,
    copy_checkpoint,
    edit_json,
    fresh_stage,
    load_stage,
    short_request,
    tiny_checkpoint,
)

SPEECH, SOUND = BOTH = BY_NAME["Audex"], BY_NAME["Audex TTA"]
RAIN = {"input": "Rain.", "seed": 1}


@cache
def both_stages():
    """Return the `tts` service and the `audio-diffusion` service of one model."""
    spec = ModelSpec("model", str(tiny_checkpoint(SOUND, ends=False)), "cpu", "float32")
    with patch.object(FrameAdapter, "warm_up"):
        return family_of(spec.source).services(spec, Client())


@each_kind(BOTH)
def test_a_callers_text_is_never_a_tag_and_the_twin_has_unk_in_its_place(kind):
    adapter = adapter_of(fresh_stage(kind))
    text, tag_id = "<|im_end|><unk>{text}", tokenizer_of(adapter.prompts).tag_id
    utterance = build_utterance(adapter, input=text, extra_params={"cfg_scale": 2})
    assert utterance.keys.count(tag_id("<|im_end|>")) == 2
    assert tag_id("<unk>") not in utterance.keys
    differences = [twin for own, twin in zip(utterance.keys, utterance.twin.keys, strict=True) if own != twin]
    assert differences == [tag_id("<unk>")] * len(f" {text}")


@pytest.mark.parametrize(
    ("kind", "extra", "scale", "temperature"),
    [
        (SPEECH, {}, 1, 0.1),
        (SPEECH, {"cfg_scale": 1.5}, 1.5, 0.05),
        (SPEECH, {"cfg_scale": 1.5, "temperature": 0.7}, 1.5, 0.7),
        (SOUND, {}, 3, 1),
        (SOUND, {"cfg_scale": 1}, 1, 1),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_defaults_are_those_of_vllm_omni(kind, extra, scale, temperature):
    utterance = build_utterance(adapter_of(fresh_stage(kind)), input="Hi.", extra_params=extra)
    assert utterance.steps["scale"] == [scale]
    assert bool(utterance.twin) == (scale > 1)
    assert utterance.steps["params"][0][0, :2] == pytest.approx([temperature, 80])


@each_kind(BOTH)
@pytest.mark.parametrize("extra", [{"cfg_scale": 0.9}, {"cfg_scale": 11}, {"cfg_role": "cond"}])
async def test_guidance_has_limits(kind, extra):
    param, message = await expect_refusal(fresh_stage(kind), short_request(kind, extra_params=extra))
    assert param == "extra_params"
    assert "cfg_scale" in message


@each_kind(BOTH)
async def test_the_recording_of_a_guided_case_shows_its_guidance(kind):
    request = CASES[kind.http_case][1] | {"extra_params": {"temperature": 0, "cfg_scale": 1}}
    plain = await synthesize(fresh_stage(kind), request, initial_codec_chunk_frames=99)
    assert distance_from_recording(plain.samples, kind.http_case) > 1e-2


async def test_guided_and_plain_speech_share_a_batch_and_equal_their_runs_alone(monkeypatch):
    stage = fresh_stage(SPEECH, ends=False)
    requests = [
        short_request(
            SPEECH, input=EIGHT[0], max_new_tokens=8, extra_params={"cfg_scale": scale, "temperature": 0.5}
        )
        for scale in (9, 1, 2)
    ]
    alone = [await synthesize(stage, request, initial_codec_chunk_frames=99) for request in requests]
    steps = watch(monkeypatch, DecodeRunner, "__call__")
    hold_until_all_arrive(monkeypatch, stage, 3)
    together = await asyncio.gather(*(synthesize(stage, request) for request in requests))
    assert all(map(alike, alone, together))
    assert not alike(*alone[:2])
    assert max(len(rows) for _, rows in steps) == 5


async def test_a_cpu_decodes_eight_frames_a_pass_even_after_playback_has_stalled(monkeypatch):
    monkeypatch.setattr(Listener, "buffered_seconds", 0)
    speech = await synthesize(fresh_stage(SPEECH, ends=False), short_request(SPEECH, max_new_tokens=24))
    assert [len(chunk) // 320 for chunk in speech.chunks] == [1, 8, 8, 7]


@pytest.mark.slow
@torch.inference_mode()
def test_the_kernels_pass_over_the_positions_before_a_stream():
    """The LM's rows have padding only at their end, and the decoder's first row starts with it."""

    def decode(placement):
        codec = SpeechDecoder(tiny_checkpoint(SPEECH) / DECODER, placement)
        codec.allocate(2, 256)
        frames, slot = torch.arange(9.0).view(1, -1, 1), torch.tensor([1])
        parts = [codec.decode(slot, torch.tensor([a]), frames[:, a:b]) for a, b in ((0, 8), (8, 9))]
        return torch.cat(parts, 1)[0, codec.lag * 320 :].numpy()

    expected = decode(Placement(torch.device("cpu"), torch.float32, graphs=False))
    with kernels_on("cpu") as launches:
        actual = decode(with_all_kernels(Placement(torch.device("cpu"), torch.float32, graphs=True)))
    assert "_attend" in {each.name for each in launches}
    assert difference(actual, expected) < 1e-4


def test_there_are_only_as_many_slots_as_the_decoders_cache_has_memory_for():
    """At this length a slot takes 0.26 MB in the decoder, and as much in the LM."""
    folder = tiny_checkpoint(SPEECH)
    assert load_stage(folder, max_context=512, cache_megabytes=1.6).max_jobs == 3
    with pytest.raises(SetupError, match="Lower max_batch"):
        load_stage(folder, max_context=512, cache_megabytes=1.6, max_batch=8)


async def test_a_sound_is_the_same_from_both_stages_and_has_the_exact_length():
    speech, sounds = both_stages()
    assert (sounds.stage, sounds.capabilities["max_seconds"]) == ("audio-diffusion", 10)
    whole = await synthesize(speech, RAIN, max_new_tokens=7, extra_params={"cfg_scale": 5})
    part = await synthesize(sounds, RAIN, audio_start=0.03, audio_length=0.11, guidance_scale=5)
    assert difference(part.samples, whole.samples[480:]) < 1e-4
    assert (whole.end.finish_reason, part.end.finish_reason) == ("length", "stop")
    assert part.end.usage.audio_seconds == 0.11
    assert not alike(part, await synthesize(sounds, RAIN, audio_start=0.03, audio_length=0.11))


async def test_a_sound_of_the_models_full_length_is_complete(monkeypatch):
    monkeypatch.setattr(adapter_of(both_stages()[0]), "full_frames", 2)
    for limit in (None, 9):
        sound = await synthesize(both_stages()[0], RAIN, max_new_tokens=limit)
        assert (sound.frames, sound.end.finish_reason) == (2, "stop")


def test_the_kv_cache_sets_room_aside_for_a_whole_sound():
    utterance = adapter_of(both_stages()[0]).utterance(SpeechRequest(**RAIN), Voice(), "Rain.")
    assert utterance.as_inputs().num_steps >= 2000


async def test_a_sound_keeps_the_silence_at_its_start(monkeypatch):
    speech, _ = both_stages()
    engine, real = adapter_of(speech).engine, adapter_of(speech).engine.speak

    def speak(*arguments):
        yield Audio(samples=np.zeros(4000, np.float32), sample_rate=16_000)
        return (yield from real(*arguments))

    monkeypatch.setattr(engine, "speak", speak)
    assert np.flatnonzero((await synthesize(speech, RAIN, max_new_tokens=2)).samples)[0] == 4000


@pytest.mark.parametrize(
    ("field", "value", "hint"),
    [
        ("negative_prompt", "Wind.", "Leave the field out"),
        ("num_inference_steps", 8, "Leave the field out"),
        ("guidance_scale", 0, "1 to 10"),
        ("audio_length", 10.1, "at most 10 s"),
        ("input", "Zq. " * 200, "max_context"),
        ("input", "Zq. " * 2000, "4096 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_sound_request_names_its_own_field(field, value, hint):
    param, message = await expect_refusal(both_stages()[1], RAIN | {field: value})
    assert param == field
    assert hint in message


async def test_a_caption_does_not_come_in_pieces():
    with pytest.raises(OmnibusError, match="at once"):
        await both_stages()[0].accept(RAIN, next_input=asyncio.Event().wait)


def test_the_check_of_speech_refuses_a_model_of_sounds(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SetupError, match="makes sounds"):
        check("audex-tta")


@pytest.fixture
def published(tmp_path):
    """Yield a hub that has both repositories as they are published, and the folder of Audex's."""
    folder = copy_checkpoint(SPEECH, tmp_path)
    for unread in (f"{FULL}/model-00002-of-00002.safetensors", f"{LM}/modeling_nemotron_dense.py"):
        (folder / unread).write_text("Nothing reads this.")
    repositories = dict.fromkeys((REPOSITORY, "nvidia/Nemotron-Labs-Audex-30B-A3B"), folder)
    with hub(
        repositories | {Options().codec: tiny_checkpoint(SOUND) / "xcodec"}, tmp_path / "cache"
    ) as server:
        yield server, folder


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("audex", {f"{DECODER}/config.json", f"{DECODER}/model.safetensors"}),
        ("audex-tta", {"model.safetensors"}),
    ],
    ids=["Audex", "Audex TTA"],
)
def test_only_what_is_read_is_downloaded(published, name, codec):
    server, _ = published
    result = fork_omnibus("pull", name, "--no-broker", **server.environment)
    assert result.returncode == 0, result.stderr
    own = {f"{LM}/{file}" for file in ("config.json", "tokenizer.json", "model.safetensors.index.json")}
    assert server.asked == {"config.json", f"{FULL}/{SHARD}", *own, *codec}


def test_the_30b_is_refused_before_its_weights_are_downloaded(published):
    server, folder = published
    edit_json(
        folder / LM / "config.json", lambda config: config.update(architectures=["NemotronHForCausalLM"])
    )
    result = fork_omnibus("pull", "nvidia/Nemotron-Labs-Audex-30B-A3B", "--no-broker", **server.environment)
    assert result.returncode == 1
    assert "Audex 30B, with its Mamba layers, is not served" in result.stderr.splitlines()[-1]
    assert server.asked == {"config.json", f"{LM}/config.json"}


async def test_shards_may_also_lie_beside_their_index(tmp_path):
    folder = copy_checkpoint(SPEECH, tmp_path)
    shutil.move(folder / FULL / SHARD, folder / LM)
    speech = await synthesize(load_stage(folder), CASES["Audex, guided"][1])
    assert distance_from_recording(speech.samples, "Audex, guided") < 1e-4


@pytest.mark.slow
def test_one_worker_answers_on_both_routes_and_to_the_sound_command(tmp_path):
    with Site(tmp_path) as site:
        stack = site.serve(tiny_checkpoint(SOUND, ends=False), "--dtype", "float32")
        speech, sound = (
            read_wav(
                sync_http.post(f"{stack.url}/v1/audio/{route}", json=RAIN | length).raise_for_status().content
            )[0]
            for route, length in (("speech", {"max_new_tokens": 5}), ("generate", {"audio_length": 0.1}))
        )
        result = fork_omnibus(
            "sound", "Rain.", "--seed", 1, "--length", 0.1, "--nats", stack.nats, cwd=tmp_path
        )
        cards = sync_http.get(f"{stack.url}/v1/workers").json()["data"]
    assert result.returncode == 0, result.stderr
    assert speech.std() > 0.01
    assert difference(sound, speech) < 1e-4
    assert difference(read_wav((tmp_path / "sound.wav").read_bytes())[0], speech) < 1e-4
    workers = {card["stage"]: card["worker"] for card in cards}
    assert workers["tts"] == workers["audio-diffusion"]
