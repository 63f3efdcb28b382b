"""What holds for every family that speaks frame by frame, on tiny checkpoints in the published layouts."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from omnibus import SpeechRequest
from omnibus.voice_continuity import VoiceContinuity
from omnibus_services.engine.codec.token2wav import DecodeChunk
from omnibus_services.engine.kvcache.attention import EagerAttention
from omnibus_services.engine.runner.speech_engine import SpeechEngine
from omnibus_services.runtime.jobs import Listener, run_inline
from omnibus_services.tts.cosyvoice3.codec import NO_REFERENCE
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import Voice
from tests.parity.recorded import CASES, FILE
from tests.support.checkpoints.layouts import profiles
from tests.support.hardware import each_device
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import (
    alike,
    difference,
    expect_refusal,
    hold_until_all_have_come,
    load_stage,
    off_the_recording,
    on_meta,
    synthesize,
    watch,
    with_graphs,
)
from tests.support.texts import EIGHT

RECORDED = np.load(FILE)
# The checkpoints that clone, and the rates at which they hear.
CLONERS = {"Base": 24_000, "VoxCPM2": 16_000, "Ming TTS": 44_100, "Fish Speech": 44_100, "MOSS local": 48_000}
CLONERS |= dict.fromkeys(("Higgs v2", "Higgs v3", "MOSS delay", "CosyVoice3"), 24_000)
KINDS = [*CLONERS, "Voxtral TTS"]
WITH_A_VOICE = ["CustomVoice", *KINDS[1:]]
each_cloner, each_kind = (pytest.mark.parametrize("kind", kinds) for kinds in (CLONERS, KINDS))
# The others' codecs start from silence, or keep nothing.
each_primed = pytest.mark.parametrize("kind", ["Base", "VoxCPM2"])
each_inventor = pytest.mark.parametrize("kind", ["VoiceDesign", "VoxCPM2", "Ming TTS", "MOSS delay"])


def clone(kind, voice=0, **fields):
    """Or one of its own voices, where it cannot."""
    reference = {"voice": ("casual_female", "fr_male")[voice]}
    if kind in CLONERS:
        reference = {
            "ref_audio": make_reference_audio(CLONERS[kind], 1.3 + voice, 140 + 60 * voice),
            "ref_text": "Ah.",
        }
    return {"input": EIGHT[0], "seed": 1, "max_new_tokens": 12} | reference | fields


def short(kind, **fields):
    voice = {key: clone(kind)[key] for key in ("ref_audio", "ref_text")} if kind == "CosyVoice3" else {}
    return {"input": "Hi.", "seed": 1, "max_new_tokens": 3} | voice | fields


def eight(kind):
    def frames(n):
        """Enough for codecs to run side by side. CosyVoice3's do so when speeches end together."""
        return {"Ming TTS": 14 + 4 * n, "CosyVoice3": 12 - n, "Higgs v2": 16, "Higgs v3": 16}.get(kind, 4 + n)

    return [clone(kind, n % 2, input=text, seed=n, max_new_tokens=frames(n)) for n, text in enumerate(EIGHT)]


@pytest.mark.parametrize("case", CASES)
async def test_it_gives_the_waveform_of_an_independent_implementation(loaded, case):
    assert RECORDED[case].std() > 0.01
    assert await off_the_recording(stage := loaded(CASES[case][0]), case) < 1e-4
    if case.endswith("to its end"):
        assert (await synthesize(stage, CASES[case][1])).end.finish_reason == "stop"


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("a speaker", "talker.model.layers.1.self_attn.k_norm.weight"),
        ("a speaker", "talker.code_predictor.lm_head.14.weight"),
        ("a speaker", "decoder.decoder.2.block.3.act1.beta"),
        ("a vector", "speaker_encoder.fc.weight"),
        ("a clone", "encoder.downsample.conv.weight"),
        ("plain", "residual_lm.layers.0.mlp.up_proj.weight"),
        ("plain", "feat_decoder.estimator.delta_time_mlp.linear_1.bias"),
        ("plain", "decoder.model.4.block.0.alpha"),
        ("a reference", "encoder.fc_mu.weight_v"),
    ],
)
async def test_with_a_part_broken_it_does_not(broken, case, tensor):
    assert await broken(case, tensor) > 1e-3


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, "auto") for kind in KINDS), ("Base", "float32"), ("VoxCPM2", "float32")]
)
async def test_eight_requests_with_two_voices_share_steps_and_each_equal_their_run_alone(
    tiny, monkeypatch, kind, dtype
):
    stage, requests = load_stage(tiny(kind, ends=False), dtype=dtype), eight(kind)
    alone = [await synthesize(stage, request) for request in requests]
    stage = load_stage(tiny(kind, ends=False), dtype=dtype)
    await asyncio.gather(*(synthesize(stage, request, input="Hi.") for request in requests[:2]))
    steps, decodings = (
        watch(monkeypatch, stage._adapter.engine, "_decode_runner"),
        watch(monkeypatch, stage._adapter.codec, "decode"),
    )
    hold_until_all_have_come(monkeypatch, stage, len(requests))
    together = await asyncio.gather(*(synthesize(stage, request) for request in requests))
    assert list(map(alike, alone, together)) == [True] * 8
    assert max(len(slots) for slots, *_ in steps) >= 5
    assert max(len(rows) for rows, *_ in decodings) >= 2


@each_primed
async def test_the_first_chunk_is_one_frame_and_the_chunks_join_into_one_pass(tiny, monkeypatch, kind):
    stage = load_stage(tiny(kind, ends=False))
    adapter, request = stage._adapter, clone(kind, max_new_tokens=30, x_vector_only_mode=True)
    decodings = watch(monkeypatch, adapter.codec, "decode")
    monkeypatch.setattr(Listener, "buffered_seconds", 1.0)  # however slow this machine is
    speech = await synthesize(stage, request)
    sizes = [len(chunk) // adapter.codec.frame_samples for chunk in speech.chunks]
    assert (sizes[0], sum(sizes), max(sizes) > 1) == (1, 30, True)
    frames = torch.cat([frames for *_, frames in decodings], 1)
    adapter.codec.conv_state.restore(0)
    whole = adapter.codec.decode(torch.tensor([0]), torch.tensor([0]), frames)[0].numpy()
    assert difference(speech.samples, whole) < 1e-4

    later = await synthesize(stage, request, initial_codec_chunk_frames=5)
    assert (len(later.chunks[0]), alike(later, speech)) == (5 * adapter.codec.frame_samples, True)


@pytest.mark.parametrize("kind", KINDS[2:])
async def test_it_streams_and_the_chunks_join_into_the_sound_of_one(tiny, monkeypatch, kind):
    stage, request = load_stage(tiny(kind, ends=False)), clone(kind, max_new_tokens=56)
    monkeypatch.setattr(Listener, "buffered_seconds", 0.3)  # however slow this machine is
    streamed = await synthesize(stage, request)
    decoding, frame = stage._adapter.engine._decoder, stage._adapter.codec.frame_samples
    decoding.chunk_sizes, decoding._max_frames = [2**n for n in range(8)], 512
    whole = await synthesize(stage, request, initial_codec_chunk_frames=99)
    # A patch or a block, less what the codec looks ahead.
    first = {"Ming TTS": 3, "CosyVoice3": 15}.get(kind, 1)
    assert (len(streamed.chunks[0]), len(streamed.samples), len(whole.chunks)) == (
        first * frame,
        56 * frame,
        1,
    )
    assert (len(streamed.chunks) > 2, alike(streamed, whole)) == (True, True)


@each_primed
async def test_a_clone_holds_its_own_frames_and_none_of_the_reference(tiny, monkeypatch, kind):
    stage = load_stage(tiny(kind, ends=False))
    codec = stage._adapter.codec
    primings, decodings = watch(monkeypatch, codec, "codec_state"), watch(monkeypatch, codec, "decode")
    speech = await synthesize(stage, clone(kind))
    made = torch.cat([frames for slots, _, frames in decodings if slots != codec.conv_state.padding_slot], 1)
    context = 3 if kind == "VoxCPM2" else 99  # as much of the reference as the makers' library decodes
    reference = primings[0][0][-context:].flatten(1).float()[None]
    codec.conv_state.restore(0)
    both = codec.decode(torch.tensor([0]), torch.tensor([0]), torch.cat([reference, made], 1))[0].numpy()
    assert difference(speech.samples, both[reference.shape[1] * codec.frame_samples :]) < 1e-4


@each_kind
@each_device
async def test_padded_and_replayed_passes_give_the_same(tiny, monkeypatch, kind, device):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    folder, requests = tiny(kind, ends=False), eight(kind)[:5]
    plain = load_stage(folder)
    live = [await synthesize(plain, request) for request in requests]
    with_graphs(monkeypatch)
    stage = load_stage(folder, device, max_batch=8, max_context=512)
    engine = stage._adapter.engine
    assert all(part._graphs for part in (engine._prefill_runner, engine._decode_runner))
    assert kind == "CosyVoice3" or engine._decoder._graphs
    padded = await asyncio.gather(*(synthesize(stage, request) for request in requests))
    assert max(difference(one.samples, other.samples) for one, other in zip(live, padded, strict=True)) < 1e-3


@pytest.mark.parametrize("kind", WITH_A_VOICE)
@each_device
async def test_in_bfloat16_its_prompt_and_its_codec_stay_near_float32(tiny, monkeypatch, kind, device):
    def parts(stage):
        adapter = stage._adapter
        model, voice = adapter.engine._model, Voice(next(iter(adapter.capabilities.supported_speakers), None))
        prompt = adapter.utterance(SpeechRequest(input=""), voice, EIGHT[0], torch.Generator()).prompt
        there = model.cache.tensor.device
        hidden = model.read(
            EagerAttention(model.cache, [0], [0], len(prompt[0])), *(each[None].to(there) for each in prompt)
        )
        if kind == "CosyVoice3":
            chunk = DecodeChunk(NO_REFERENCE, np.arange(3.0)[:, None], 3, 0, 3)
            return hidden.float().cpu(), adapter.codec._generate_mels([chunk])[0].cpu()
        adapter.codec.conv_state.restore(0)
        slot, frames = (
            torch.tensor([0], device=there),
            torch.arange(3.0 * adapter.codec.frame_width).view(1, 3, -1) % 5,
        )
        return hidden.float().cpu(), adapter.codec.decode(slot, slot, frames.to(there)).float().cpu()

    narrow = load_stage(tiny(kind), device, "bfloat16", max_batch=8, max_context=512)
    assert (await synthesize(narrow, short(kind))).samples.std() > 0.01
    with torch.inference_mode():
        for ours, exact in zip(parts(narrow), parts(load_stage(tiny(kind))), strict=True):
            assert (ours - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("kind", WITH_A_VOICE)
async def test_an_overflow_fails_its_own_request_and_leaves_nothing_in_its_slot(tiny, monkeypatch, kind):
    with_graphs(monkeypatch)
    stage, brief = load_stage(tiny(kind, ends=False), max_batch=2, max_context=512), short(kind)
    expected, engine = await synthesize(stage, brief), stage._adapter.engine
    real, beyond = engine._prefill_chunk, expected.end.usage.input_tokens + 12

    def prefill_and_spoil(sequence):
        real(sequence)
        if len(sequence.slot.cached_keys) > beyond:
            engine._model.cache.tensor[0, sequence.slot.index, :, :, beyond] = torch.nan

    monkeypatch.setattr(engine, "_prefill_chunk", prefill_and_spoil)
    spoilt, beside = await asyncio.gather(
        synthesize(stage, brief, input=EIGHT[0]), synthesize(stage, brief), return_exceptions=True
    )
    assert "overflowed" in spoilt.message
    for speech in (beside, *await asyncio.gather(synthesize(stage, brief), synthesize(stage, brief))):
        assert alike(speech, expected)


@pytest.mark.parametrize("kind", WITH_A_VOICE)
def test_no_pass_reads_anything_back_from_its_device(tiny, kind):
    adapter = on_meta(tiny(kind), graphs=True, max_batch=4, max_context=512, cache_megabytes=100)
    model, codec = adapter.engine._model, adapter.codec

    def rows(padding, count):
        return [tensor.repeat_interleave(count, dim=0) for tensor in padding]

    adapter.engine._prefill_runner(1, 7, *rows(model.prefill_padding, 20))
    frames = adapter.engine._decode_runner([0, 2, 3], [5, 300, 7], *rows(model.decode_padding, 3))
    width = {"Ming TTS": 32, "MOSS delay": 7, "CosyVoice3": 1}.get(kind) or codec.frame_width
    assert (frames.is_meta, frames.shape) == (True, (3, 1 + width))
    if kind == "CosyVoice3":  # whose codec is no graph
        return
    sound = adapter.engine._decoder._graphs[2](
        torch.tensor([0, 1, 3]), torch.tensor([0, 9, 4]), torch.zeros(3, 2, codec.frame_width)
    )
    assert (sound.is_meta, sound.shape) == (True, (3, 2 * codec.frame_samples))


@pytest.mark.parametrize(
    ("kind", "limits"), [("CustomVoice", [192, 12 * 19]), ("VoxCPM2", [34, 6 * 20 + 10])]
)
def test_the_limit_of_a_segment_follows_from_its_text(tiny, kind, limits):
    adapter = load_stage(tiny(kind))._adapter
    request, voice = SpeechRequest(input=""), Voice(adapter.capabilities.supported_speakers[0])
    texts = "Hi.", "Hi, and so on, sir."
    assert [adapter.utterance(request, voice, text, torch.Generator()).limit for text in texts] == limits


async def test_a_runaway_is_cut_at_that_limit_or_the_callers_and_says_so(tiny):
    endless = load_stage(tiny("VoxCPM2", ends=False))
    for cap, frames in ((None, 34), (35, 35)):
        speech = await synthesize(endless, input="Hi.", max_new_tokens=cap)
        assert (speech.end.finish_reason, speech.frames) == ("length", frames)
    for kind in ("CustomVoice", "VoxCPM2"):
        assert (
            await synthesize(load_stage(tiny(kind)), input="Good day.", seed=1)
        ).end.finish_reason == "stop"


def end_after(monkeypatch, seconds):
    """Every segment, as if the model had. Gives the prompts from now on."""
    real, prompts = SpeechEngine.speak, []

    def speak(engine, utterance, *rest):
        prompts.append(list(utterance.keys[1:]))
        limit = 4 * int(seconds / 4 * engine.frame_rate)
        return replace((yield from real(engine, replace(utterance, limit=limit), *rest)), cut=False)

    monkeypatch.setattr(SpeechEngine, "speak", speak)
    return prompts


@each_inventor
def test_a_long_text_in_an_invented_voice_is_cloned_from_its_own_start(tiny, monkeypatch, kind):
    adapter = load_stage(tiny(kind, ends=False))._adapter
    prompts = end_after(monkeypatch, 6)
    segments, text = watch(monkeypatch, adapter, "utterance"), " ".join([*EIGHT, *EIGHT[:3]])
    request = SpeechRequest(input=text, instructions="An old man.", seed=1)
    *_, end = run_inline(adapter.speak(request, Voice("default"), Script(text), Listener()))
    (_, first, opening, _), *later = segments
    assert (" ".join(said for _, _, said, _ in segments), end.finish_reason) == (text, "stop")
    assert (len(later), first.features) == (2, None)
    assert {(id(voice.features), voice.ref_text) for _, voice, *_ in later} == {
        (id(later[0][1].features), opening)
    }
    assert later[0][1].features is not None

    # Another seed changes nothing in a prompt but the sound that it holds.
    request.seed, two_segments = 2, f"{opening} {later[0][2]}"
    run_inline(adapter.speak(request, Voice("default"), Script(two_segments), Listener()))
    assert (prompts[3] == prompts[0], prompts[4] == prompts[1]) == (True, False)


@each_inventor
async def test_so_is_a_text_in_several_requests_whichever_worker_they_reach(tiny, monkeypatch, kind):
    same, other = load_stage(tiny(kind, ends=False)), load_stage(tiny(kind, ends=False))
    prompts, narration = end_after(monkeypatch, 1), VoiceContinuity(None)
    *earlier, last = (
        {"input": text, "instructions": "Old."} | narration.fields_for(text)
        for text in ("<br>", "It is **2**.", "So.", "Go.")
    )
    for request in earlier[1:]:
        await synthesize(same, request)
    segments = watch(monkeypatch, same._adapter, "utterance")
    kept, remade = await synthesize(same, last), await synthesize(other, last)
    assert [(voice.ref_text, text) for _, voice, text, _ in segments] == [("It is 2. So.", "Go.")]
    assert (len(prompts), prompts[3], prompts[4] == prompts[0]) == (6, prompts[0], False)
    assert difference(kept.samples, remade.samples) < 1e-3
    assert not alike(kept, await synthesize(same, last, opening=None))
    assert (await expect_refusal(same, last, seed=None))[0] == "seed"


async def test_a_piece_that_was_refused_or_cut_is_left_out_of_the_voice(tiny, monkeypatch):
    stage = load_stage(tiny("VoxCPM2"))
    request = {"input": "Good day.", "seed": 1}
    assert alike(
        await synthesize(stage, request, opening=["𠮷" * 399 + "。"]), await synthesize(stage, request)
    )
    request["max_new_tokens"] = 2
    assert alike(await synthesize(stage, request, opening=["Go on."]), await synthesize(stage, request))


def test_an_opening_that_is_said_again_is_scheduled_as_a_stream_and_not_as_an_overdue_start(
    tiny, monkeypatch
):
    adapter, listener, playing = load_stage(tiny("VoxCPM2"))._adapter, Listener(), []
    real = adapter.engine._decode_runner
    monkeypatch.setattr(
        adapter.engine,
        "_decode_runner",
        lambda *given: playing.append(bool(listener.underrun_at)) or real(*given),
    )
    request = SpeechRequest(input="Go.", seed=1, opening=["Good day."])
    *_, end = run_inline(adapter.speak(request, Voice("default"), Script("Go."), listener))
    assert playing[:2] == [False, True]
    assert not playing[-end.usage.output_tokens]


@each_cloner
async def test_a_voices_prompt_is_reused_by_that_voice_alone(tiny, monkeypatch, kind):
    stage = load_stage(tiny(kind, ends=False))
    reads = watch(monkeypatch, stage._adapter.engine._prefill_runner, "_run")
    requests, starts, speeches = [clone(kind), clone(kind, input="No."), clone(kind, 1), clone(kind)], [], []
    for request in requests:
        reads.clear()
        speeches.append(await synthesize(stage, request))
        starts.append(int(reads[0][0].positions[0, 0]) if reads else None)
    assert (starts[0], starts[1] > 3, starts[2], starts[3] != 0) == (0, True, 0, True)
    assert alike(speeches[0], speeches[3])
    assert alike(speeches[1], await synthesize(load_stage(tiny(kind, ends=False)), requests[1]))


@pytest.mark.parametrize("kind", ["Base", "VoxCPM2", "Higgs v2", "Ming TTS"])  # each kind of state by slot
async def test_a_hang_up_frees_its_slot_and_leaves_nothing_in_it(tiny, kind):
    stage = load_stage(tiny(kind, ends=False), max_batch=1)
    before = await synthesize(stage, clone(kind))
    frames = await stage.accept(clone(kind, 1, max_new_tokens=400), None)
    await anext(frames)
    await frames.aclose()
    assert alike(await synthesize(stage, clone(kind)), before)


@pytest.mark.parametrize("kind", ["Higgs v2", "Higgs v3", "Fish Speech", "MOSS delay"])
async def test_a_precomputed_voice_equals_the_sample_that_it_was_made_of(
    loaded, tiny, tmp_path, caplog, kind
):
    stage, request = loaded(kind), clone(kind)
    codes = (
        await stage._reference_cache.encode(SpeechRequest(input=""), Voice(sample=request["ref_audio"]))
    ).features
    model_type = {"Fish Speech": "fish_speech", "MOSS delay": "moss_tts"}.get(
        kind, f"higgs_audio_{kind[-2:]}"
    )
    voices = {
        "Ann": {"ref_code": codes, "ref_text": "Ah."},
        "wild": {"ref_code": codes + 4096, "ref_text": "Ah."},
    }
    profiled = load_stage(tiny(kind), custom_voice_dir=profiles(tmp_path, model_type, **voices))
    assert (profiled.capabilities["precomputed_speakers"], "'wild'" in caplog.text) == (("Ann",), True)
    assert alike(
        await synthesize(profiled, request, voice="ann", ref_audio=None, ref_text=None),
        await synthesize(stage, request),
    )


@each_cloner
@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"extra_params": {"temprature": 1}}, "extra_params", "The keys:"),
        ({"ref_audio": b"not a sound"}, "ref_audio", ""),
        ({"ref_audio": make_reference_audio(8_000, 31)}, "ref_audio", "30"),
        ({"ref_text": "Zq. " * 1000, "non_streaming_mode": True}, "ref_text", "max_context"),
        ({"language": "Klingon"}, "language", "en"),
    ],
    ids=["key", "bytes", "long sample", "long transcript", "language"],
)
async def test_a_bad_request_names_its_field(loaded, kind, fields, param, says):
    if kind.startswith("MOSS") and param == "ref_text":  # it reads no transcript
        fields, param = {"instructions": fields["ref_text"]}, "instructions"
    named, message = await expect_refusal(loaded(kind), clone(kind, **fields))
    assert (named, says in message) == (param, True), message


async def segments_of(loaded, monkeypatch, kind, text):
    """As the model is given them, in English."""
    stage, real = loaded(kind), SpeechEngine.speak
    monkeypatch.setattr(
        SpeechEngine, "speak", lambda engine, one, *rest: real(engine, replace(one, limit=1), *rest)
    )
    utterances = watch(monkeypatch, stage._adapter, "utterance")
    await synthesize(stage, short(kind, input=text, language="en", max_new_tokens=None))
    return [segment for _, _, segment, _ in utterances]


@pytest.mark.parametrize(
    ("kind", "tagged"),
    [
        ("Fish Speech", "<|speaker:1|> <|phoneme_start|>EY1 T<|phoneme_end|>"),
        ("Higgs v3", "<|prosody:speed_very_slow|><|sfx:2_claps|>"),
        ("MOSS local", "[pause 3.2s]"),
        ("CosyVoice3", "<strong>[EY1][T]</strong>"),
    ],
)
async def test_numbers_are_written_out_around_a_models_tags_and_never_in_them(
    loaded, monkeypatch, kind, tagged
):
    segments = await segments_of(loaded, monkeypatch, kind, f"Take 2 {tagged} of **3**.")
    assert segments == [f"Take two {tagged} of three."]


@pytest.mark.parametrize(
    ("kind", "tags", "in_force"),
    [
        ("Fish Speech", ["<|speaker:0|>", "<|speaker:1|>", "", "<|speaker:0|>"], "<|speaker:1|>"),
        (
            "Higgs v3",
            ["<|emotion:awe|>", "<|emotion:anger|><|sfx:sigh|>", "", "<|emotion:fear|>"],
            "<|emotion:anger|>",
        ),
    ],
)
async def test_a_lasting_tag_holds_over_segments_until_the_next(loaded, monkeypatch, kind, tags, in_force):
    sentences = [f"{tag}And {'on and ' * 30}on." for tag in tags]
    segments = await segments_of(loaded, monkeypatch, kind, " ".join(sentences))
    sentences[2] = in_force + sentences[2]
    assert segments == sentences


@pytest.mark.parametrize("kind", ["Higgs v3", "Fish Speech"])
async def test_a_model_of_every_language_takes_a_rare_ones_code(loaded, kind):
    assert (await synthesize(loaded(kind), short(kind, language="uk"))).frames == 3
