import asyncio
import dataclasses
import multiprocessing
import platform
import random
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import cycle

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from piper import PiperVoice as LibraryVoice
from piper import SynthesisConfig

from omnibus import Audio, Client
from omnibus.errors import SetupError
from omnibus_services.spec import ModelSpec
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.tts.piper import adapter, graph_split, network, sessions
from omnibus_services.tts.piper.files import fetch
from omnibus_services.tts.piper.voice import MAX_PHONEMES, PiperVoice
from tests.support.checkpoints.tiny_piper import export_voice
from tests.support.sound import pitch, read_wav, samples_of, transcribe, word_error_rate
from tests.support.texts import EIGHT, SENTENCE

pytestmark = [pytest.mark.real_weights, pytest.mark.filterwarnings("ignore")]

DEFAULT = "en_US-ljspeech-medium"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("voices") / "tiny.onnx"
    export_voice(path)
    return path


def files_of(source):
    (files,) = fetch(ModelSpec("piper", str(source))).values()
    return files


@pytest.fixture(scope="module", params=[DEFAULT, "en_US-john-medium", "en_GB-cori-high", "tiny"])
def loaded(request, tiny):
    files = files_of(tiny if request.param == "tiny" else request.param)
    return files, PiperVoice(files, Phonemizer())


def in_chunks(voice, ids, settings, sizes):
    sentence, pieces = voice.network.encode(ids, settings, np.random.default_rng(5)), []
    for size in cycle(sizes):
        if not sentence.frames_left:
            return np.concatenate(pieces)
        pieces.append(voice.network.decode(sentence, size))


def test_chunks_equal_the_whole_graph(loaded):
    files, voice = loaded
    (ids,), settings = voice.phoneme_ids(EIGHT[0]), voice.graph_inputs(2)
    samples = in_chunks(voice, ids, settings, [28, 1, 57, 90])

    model = onnx.load(files.graph)
    graph_split.take_noise_as_input(model)
    noise, channels = np.random.default_rng(5), 32 if voice.speaker_ids else 192
    inputs = settings | {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        graph_split.DURATION_NOISE: noise.standard_normal((1, 2, len(ids)), np.float32),
        graph_split.LATENT_NOISE: noise.standard_normal((1, channels, len(samples) // 256), np.float32),
    }
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (whole,) = session.run(None, {value.name: inputs[value.name] for value in model.graph.input})
    assert np.abs(whole).max() > 0.05
    np.testing.assert_allclose(samples, whole.ravel(), rtol=0, atol=1e-4)


def test_without_noise_it_equals_the_library_on_the_untouched_file(loaded):
    files, voice = loaded
    quiet = SynthesisConfig(speaker_id=1, noise_scale=0, noise_w_scale=0, normalize_audio=False)
    (chunk,) = LibraryVoice.load(files.graph, files.config).synthesize(EIGHT[1], quiet)
    (ids,), settings = voice.phoneme_ids(EIGHT[1]), voice.graph_inputs(1)
    settings["scales"][[0, 2]] = 0
    np.testing.assert_allclose(
        in_chunks(voice, ids, settings, [28, 100]), chunk.audio_float_array, rtol=0, atol=1e-4
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="onnxruntime's direct kernels are x86's")
def test_the_sizes_of_the_chunks_do_not_change_a_bit(loaded):
    _, voice = loaded
    (ids,), settings = voice.phoneme_ids(EIGHT[2]), voice.graph_inputs()
    expected = in_chunks(voice, ids, settings, [10_000])
    np.testing.assert_array_equal(in_chunks(voice, ids, settings, [28, 33, 75]), expected)


def test_the_memory_of_a_busy_moment_is_given_back():
    voice = PiperVoice(files_of(DEFAULT), Phonemizer())
    ids = voice.phoneme_ids(SENTENCE)[0]

    def in_one_chunk(_):
        sentence = voice.network.encode(ids, voice.graph_inputs(), np.random.default_rng(0))
        return voice.network.decode(sentence, sentence.frames_left)

    before = psutil.Process().memory_info().rss
    with ThreadPoolExecutor(4) as pool:
        _kept = list(pool.map(in_one_chunk, range(4)))
    assert psutil.Process().memory_info().rss - before < 150e6  # they need 600 MB while they run


def growth_of_the_arena():
    """At its peaks, and after them."""
    arena, process, peaks = sessions._shared_arena(), psutil.Process(), []
    before = process.memory_info().rss
    for blocks in (2, 3, 2, 3):
        with arena.in_use():
            held = [arena._zeros.run(None, {"count": np.array([15 << 20])}) for _ in range(blocks)]
            peaks.append(process.memory_info().rss - before)
            del held
    return min(peaks), process.memory_info().rss - before


def test_the_arena_keeps_no_block_but_its_first():
    # In a new process, since this one's heap has free pages that would hide the blocks.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        peak, after = pool.submit(growth_of_the_arena).result()
    assert (peak > 40e6, after < 30e6) == (True, True), (peak, after)


@pytest.mark.parametrize("context", ["flow_context", "decoder_context"])
def test_a_voice_whose_chunks_would_differ_does_not_load(monkeypatch, context):
    monkeypatch.setattr(
        network,
        "split_graph",
        lambda model: dataclasses.replace(graph_split.split_graph(model), **{context: 0}),
    )
    with pytest.raises(SetupError, match="windows differ"):
        adapter.load(ModelSpec("piper", "piper"))


def test_a_sentence_of_many_phonemes_is_cut_and_brackets_stay_text(tiny):
    voice = PiperVoice(files_of(tiny), Phonemizer())
    pieces = voice.phoneme_ids("777,777 " * 49)
    assert sum(map(len, pieces)) == pytest.approx(49 * len(voice.phoneme_ids("777,777")[0]), rel=0.03)
    assert max(map(len, pieces)) <= 2 * MAX_PHONEMES + 3
    assert voice.phoneme_ids("see [[this]] page") == voice.phoneme_ids("see [this]] page")


async def test_a_folder_serves_each_voice_and_speaker(site, tiny, tmp_path):
    real = files_of(DEFAULT)
    for name, graph in {"a real one": real.graph, "tiny": tiny}.items():
        shutil.copy(graph, tmp_path / f"{name}.onnx")
        shutil.copy(f"{graph}.json", tmp_path / f"{name}.onnx.json")
    site.worker(tmp_path, "--served-model-name", "mine")
    async with Client(site.nats) as client:
        (card,) = await client.discover(0.5)
        voices = ["a real one", "tiny", "tiny/first", "tiny/Second", "tiny/third"]
        assert card.capabilities["supported_speakers"] == voices
        heard = [
            await samples_of(client.speak("mine", "Hello.", seed=1, voice=voice.upper())) for voice in voices
        ]
        async with client.speak("mine", "Hello.", voice="tiny/third") as frames:
            assert (await anext(frames)).sample_rate == 16_000
    assert np.array_equal(heard[1], heard[2])
    assert len({samples.tobytes() for samples in heard}) == 4


def test_a_damaged_voice_is_named(tiny, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(tiny.read_bytes()[:5000])
    shutil.copy(f"{tiny}.json", tmp_path / "cut.onnx.json")
    with pytest.raises(SetupError, match=r"cut\.onnx and the files beside it do not load"):
        adapter.load(ModelSpec("mine", str(tmp_path)))


async def test_chunks_grow_from_a_short_first_one(client):
    async with client.speak("piper", SENTENCE) as frames:
        lengths = [frame.seconds async for frame in frames if isinstance(frame, Audio)]
    assert lengths[0] < 0.35
    assert max(lengths) > 3 * lengths[0]


async def test_a_seed_fixes_the_audio_and_none_varies_it(client):
    heard = [await samples_of(client.speak("piper", "Hello.", seed=seed)) for seed in (-7, -7, 0, None, None)]
    assert np.array_equal(heard[0], heard[1])
    assert len({samples.tobytes() for samples in heard}) == 4


async def speak(http, site, text, **fields):
    response = await http.post(site.front.speech, json={"input": text, "seed": 3, **fields})
    return response.raise_for_status().content


async def test_eight_texts_at_once_come_back_as_alone_and_are_heard(shared_site, http):
    alone = [await speak(http, shared_site, text) for text in EIGHT]
    assert await asyncio.gather(*(speak(http, shared_site, text) for text in EIGHT)) == alone

    heard = [transcribe(wav) for wav in alone]
    assert word_error_rate(" ".join(EIGHT), " ".join(heard)) <= 0.15
    assert word_error_rate(" ".join(EIGHT), " ".join(reversed(heard))) > 0.5

    files = files_of(DEFAULT)
    theirs = np.concatenate(
        [c.audio_float_array for c in LibraryVoice.load(files.graph).synthesize(" ".join(EIGHT))]
    )
    ours = np.concatenate([read_wav(wav)[0] for wav in alone])
    assert {read_wav(wav)[1] for wav in alone} == {22_050}
    assert len(ours) == pytest.approx(len(theirs), rel=0.05)
    assert pitch(ours, 22_050) == pytest.approx(pitch(theirs, 22_050), rel=0.05)


@pytest.mark.parametrize(("speed", "rate"), [(1.5, 16_000), (0.75, 48_000)])
async def test_speed_and_sample_rate_keep_the_words_and_the_pitch(shared_site, http, speed, rate):
    plain, plain_rate = read_wav(await speak(http, shared_site, SENTENCE))
    wav, *again = await asyncio.gather(
        *(speak(http, shared_site, SENTENCE, speed=speed, sample_rate=rate) for _ in range(3))
    )
    samples, got_rate = read_wav(wav)
    assert (got_rate, again) == (rate, [wav, wav])
    assert len(samples) / rate == pytest.approx(len(plain) / plain_rate / speed, rel=0.01)
    assert pitch(samples, rate) == pytest.approx(pitch(plain, plain_rate), rel=0.05)
    assert word_error_rate(SENTENCE, transcribe(wav)) <= 0.15


@pytest.mark.parametrize(
    "text",
    [
        "a\x00b",
        "你好",
        "٣",
        "ª",
        "x" * 500,
        "A." * 190,
        "é." * 70,
        "中." * 40,
        ":中." * 130,
        "<speak>&amp;</speak>",
        "\x01 5S [[a",
    ],
)
async def test_odd_text_is_spoken_without_a_fault(shared_site, http, text):
    assert len(read_wav(await speak(http, shared_site, text))[0]) > 2000


def test_no_text_changes_how_the_next_is_pronounced():
    phonemizer, config, generator = Phonemizer(), {"espeak": {"voice": "en"}}, random.Random(0)
    expected = phonemizer.phonemize(config, "Hello there.")
    endings = [
        "..",
        *("".join(generator.choices(".,!?:-'\"()[ 1a…。", k=generator.randrange(1, 5))) for _ in range(500)),
    ]
    for ending in endings:
        phonemizer.phonemize(config, f"Wait{ending}")
        assert phonemizer.phonemize(config, "Hello there.") == expected, ending
