"""Compares Piper's chunked decoding with the whole graph and with piper-tts.

The other tests that need these voices are here too, so that each voice is exported and loaded once.
"""

import json
import platform
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import cycle, pairwise

import numpy as np
import onnx
import psutil
import pytest
from piper import SynthesisConfig
from piper.patch_voice_with_alignment import add_alignment_output

from omnibus import Audio, Client
from omnibus.errors import SetupError
from omnibus_services.media.loudness import TARGET_LUFS, integrated_loudness
from omnibus_services.runtime.jobs import run_inline_for_result
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.spec import ModelSpec
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.text.words import Word, split_words
from omnibus_services.tts.graphs.graph import Graph
from omnibus_services.tts.piper import adapter, graph_split, layout
from omnibus_services.tts.piper.rewrites import simplify
from omnibus_services.tts.piper.voice import MAX_PHONEMES, PiperVoice
from omnibus_services.tts.piper.windows import WindowedSentence
from tests.support.checkpoints.tiny_piper import export_voice
from tests.support.piper_library import fetch_voice_files, load_library_voice, open_reference_session
from tests.support.processes import Site
from tests.support.sound import samples_of
from tests.support.texts import EIGHT, SENTENCE

pytestmark = [pytest.mark.real_weights, pytest.mark.filterwarnings("ignore")]

DEFAULT = "en_US-ljspeech-medium"
# This voice has the same architecture as the default one.
SECOND_MEDIUM = pytest.param("en_US-john-medium", marks=pytest.mark.slow)
# This is long enough that the first chunk's context ends before the sentence does, and the last one's starts
# after the sentence's start.
TEXT = "Hello there, my friend."
CHUNK_FRAMES = [28, 1, 57, 90]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("voices") / "tiny.onnx"
    export_voice(path)
    return path


@pytest.fixture(scope="module")
def load_voice():
    phonemizer = Phonemizer()
    return cache(lambda source: PiperVoice(fetch_voice_files(source), phonemizer, threads=2))


@pytest.fixture(scope="module", params=[DEFAULT, SECOND_MEDIUM, "en_GB-cori-high", "tiny"])
def source(request, tiny):
    return tiny if request.param == "tiny" else request.param


@pytest.fixture(scope="module")
def voice(load_voice, source):
    return load_voice(source)


def phoneme_ids(voice, text):
    return [piece.ids for piece in voice.phonemize(split_words(text))]


def decode(voice, sentence, sizes=(10_000,)):
    """Run each block over the sentence in windows of these sizes."""
    edges, sizes = [0], cycle(sizes)
    while edges[-1] < sentence.frames:
        edges.append(min(edges[-1] + next(sizes), sentence.frames))
    for block in range(len(voice.network.blocks)):
        for window in pairwise(edges):
            voice.network.run(sentence, block, *window)
    return voice.network.samples(sentence, 0, sentence.frames)


def decode_in_chunks(voice, settings, sizes):
    (ids,) = phoneme_ids(voice, TEXT)
    sentence = voice.network.encode(ids, settings, np.random.default_rng(5))
    assert sentence.frames > sum(CHUNK_FRAMES[:3])
    return decode(voice, sentence, sizes)


@pytest.fixture(scope="module")
def chunked(voice):
    return decode_in_chunks(voice, voice.graph_inputs(2), CHUNK_FRAMES)


def test_chunks_equal_the_whole_graph(source, voice, chunked):
    (ids,), model = phoneme_ids(voice, TEXT), onnx.load(fetch_voice_files(source).graph)
    graph_split.take_noise_as_input(model)
    noise, channels = np.random.default_rng(5), 32 if voice.speaker_ids else 192
    inputs = voice.graph_inputs(2) | {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        graph_split.DURATION_NOISE: noise.standard_normal((1, 2, len(ids)), np.float32),
        graph_split.LATENT_NOISE: noise.standard_normal((1, channels, len(chunked) // 256), np.float32),
    }
    session = open_reference_session(model.SerializeToString())
    (whole,) = session.run(None, {value.name: inputs[value.name] for value in model.graph.input})
    assert np.abs(whole).max() > 0.05
    np.testing.assert_allclose(chunked, whole.ravel(), rtol=0, atol=1e-4)


def test_without_noise_chunks_equal_piper_tts_on_the_untouched_graph(source, voice):
    quiet = SynthesisConfig(speaker_id=1, noise_scale=0, noise_w_scale=0, normalize_audio=False)
    (expected,) = load_library_voice(source).synthesize(TEXT, quiet)
    settings = voice.graph_inputs(1)
    settings["scales"][[0, 2]] = 0
    np.testing.assert_allclose(
        decode_in_chunks(voice, settings, [28, 100]), expected.audio_float_array, rtol=0, atol=1e-4
    )


def test_phonemes_start_where_piper_tts_aligns_them(source, voice):
    model, library = onnx.load(fetch_voice_files(source).graph), load_library_voice(source)
    add_alignment_output(model)
    library.session = open_reference_session(model.SerializeToString())
    quiet = SynthesisConfig(speaker_id=1, noise_scale=0, noise_w_scale=0)
    (chunk,) = library.synthesize("Hello, you.", quiet, include_alignments=True)
    ends = np.cumsum([alignment.num_samples for alignment in chunk.phoneme_alignments])
    (piece,), settings = voice.phonemize(split_words("Hello, you.")), voice.graph_inputs(1)
    settings["scales"][[0, 2]] = 0
    sentence = voice.network.encode(piece.ids, settings, np.random.default_rng(0))
    assert voice.phoneme_edges(piece, sentence) == pytest.approx(ends[:-1] / voice.sample_rate)


def test_each_speakers_gain_brings_other_text_to_the_target_loudness(voice):
    for speaker in voice.speaker_ids.values() or [0]:
        inputs, noise = voice.graph_inputs(speaker), np.random.default_rng(1)
        sentences = [
            voice.network.encode(ids, inputs, noise) for ids in phoneme_ids(voice, " ".join(EIGHT[1:3]))
        ]
        samples = np.concatenate([decode(voice, sentence) for sentence in sentences])
        gain = run_inline_for_result(voice.gain(speaker))
        assert integrated_loudness(samples * gain, voice.sample_rate) == pytest.approx(TARGET_LUFS, abs=1.5)
        assert abs(20 * np.log10(gain)) > 0.1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="onnxruntime's direct kernels are x86's")
def test_chunks_are_bit_identical_to_one_pass(voice, chunked):
    np.testing.assert_array_equal(chunked, decode_in_chunks(voice, voice.graph_inputs(2), [10_000]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="onnxruntime's direct kernels are x86's")
@pytest.mark.parametrize(("threads", "affordable"), [(1, 0), (2, 45), (5, 10_000)])
async def test_the_samples_are_the_same_on_any_number_of_idle_threads(voice, chunked, threads, affordable):
    (ids,) = phoneme_ids(voice, TEXT)
    sentence = voice.network.encode(ids, voice.graph_inputs(2), np.random.default_rng(5))
    for output in sentence.outputs:
        output.fill(np.nan)  # A window that reads what is not ready spoils the samples.

    def job():
        windows = WindowedSentence(voice.network, sentence)
        while windows.frames_left:
            yield Audio(samples=(yield from windows.next_chunk(lambda: affordable)).copy(), sample_rate=1)

    chunks = [frame.samples async for frame in Scheduler(threads).run(job())]
    np.testing.assert_array_equal(np.concatenate(chunks), chunked)


def test_the_rewrites_find_their_patterns(source):
    """A pattern that is missed changes no sample, and only makes the voice slow."""
    before = Graph.of(onnx.load(fetch_voice_files(source).graph))
    before, after = (Counter(node.op_type for node in graph.nodes) for graph in (before, simplify(before)))
    assert after["LayerNormalization"] == before["ReduceMean"] / 2
    assert after["MatMul"] == before["MatMul"] - 2
    assert after["ScatterElements"] == after["MatMul"] / 4 + 2
    assert after["Less"] == before["Less"] - 3  # These made the two masks, and the frames' phonemes.


def test_a_cached_voice_loads_without_onnx_and_has_the_same_gain(load_voice, tiny):
    voice = load_voice(tiny)
    cached = voice._gains.pop(0)
    assert run_inline_for_result(voice.gain(0)) == cached != 1
    program = f"""
import pathlib, sys
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.piper import adapter
adapter.load(ModelSpec("mine", {str(tiny)!r}))
assert "onnx" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_memory_of_concurrent_passes_is_released(load_voice):
    voice = load_voice(DEFAULT)
    ids = phoneme_ids(voice, SENTENCE)[0]

    def decode_whole(_):
        sentence = voice.network.encode(ids, voice.graph_inputs(), np.random.default_rng(0))
        return decode(voice, sentence)

    before = psutil.Process().memory_info().rss
    with ThreadPoolExecutor(4) as pool:
        _kept = list(pool.map(decode_whole, range(4)))
    assert psutil.Process().memory_info().rss - before < 150e6  # They need 600 MB while they run.


@pytest.mark.parametrize("block", [0, -2, -1])
def test_a_voice_whose_chunks_would_differ_does_not_load(monkeypatch, block):
    read = layout.Layout.model_validate_json

    def without_context(text):
        found = read(text)
        found.blocks[block].context = 0
        return found

    monkeypatch.setattr(layout.Layout, "model_validate_json", without_context)
    with pytest.raises(SetupError, match="windows differ"):
        adapter.load(ModelSpec("piper", "piper"))


def test_a_sentence_of_many_phonemes_is_cut_and_brackets_stay_text(load_voice, tiny):
    voice = load_voice(tiny)
    pieces = phoneme_ids(voice, "777,777 " * 49)
    assert sum(map(len, pieces)) == pytest.approx(49 * len(phoneme_ids(voice, "777,777")[0]), rel=0.03)
    assert max(map(len, pieces)) <= 2 * MAX_PHONEMES + 3
    assert phoneme_ids(voice, "see [[this]] page") == phoneme_ids(voice, "see [this]] page")


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny):
    """Serve a folder that holds the default voice and the tiny one."""
    folder, real = tmp_path_factory.mktemp("served"), fetch_voice_files(DEFAULT)
    for name, graph in {"a real one": real.graph, "tiny": tiny}.items():
        (folder / f"{name}.onnx").symlink_to(graph)
        shutil.copy(f"{graph}.json", folder / f"{name}.onnx.json")
    # The tiny voice gets the default voice's phonemes, and the shortest durations.
    config = json.loads((folder / "tiny.onnx.json").read_text())
    config |= {"espeak": json.loads(real.config.read_bytes())["espeak"], "inference": {"length_scale": 0.01}}
    (folder / "tiny.onnx.json").write_text(json.dumps(config))
    with Site(folder) as site:
        site.worker(folder, "--served-model-name", "mine")
        yield site


async def test_a_folder_serves_each_voice_and_speaker(served):
    async with Client(served.nats) as client:
        (card,) = await client.discover(1)
        voices = ["a real one", "tiny", "tiny/first", "tiny/Second", "tiny/third"]
        assert card.capabilities["supported_speakers"] == voices
        heard = [
            await samples_of(client.speak("mine", "Hello.", seed=1, voice=voice.upper())) for voice in voices
        ]
        async with client.speak("mine", "Hello.", voice="tiny/third") as frames:
            assert (await anext(frames)).sample_rate == 16_000
    assert np.array_equal(heard[1], heard[2])
    assert len({samples.tobytes() for samples in heard}) == 4


def tiny_with(tiny, folder, **changes):
    (folder / "changed.onnx").symlink_to(tiny)
    config = json.loads(tiny.with_suffix(".onnx.json").read_text())
    (folder / "changed.onnx.json").write_text(json.dumps(config | changes))
    return folder / "changed.onnx"


def test_vowel_clusters_are_merged_as_piper_tts_merges_them(load_voice, tiny, tmp_path):
    source = tiny_with(tiny, tmp_path, vowel_clusters=[["a", "ɪ"], ["o", "ʊ"]])
    (expected,), voice = load_library_voice(source).phonemize("I know my boat."), load_voice(source)
    assert "aɪ" in expected
    words = [*split_words("I know my "), Word("boat", "boat", "boʊt"), Word(".", ".")]
    assert [piece.phonemes for piece in voice.phonemize(words)] == [expected]


def test_a_voice_that_cannot_read_the_sample_keeps_its_level(load_voice, tiny, tmp_path):
    alphabet = {symbol: [index] for index, symbol in enumerate("_^$ .,абвгд")}
    voice = load_voice(tiny_with(tiny, tmp_path, phoneme_type="text", phoneme_id_map=alphabet))
    assert [run_inline_for_result(voice.gain(speaker)) for speaker in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(("unit", "count"), [("x", 500), ("A.", 190), ("é.", 70), ("中.", 40), (":中.", 130)])
async def test_text_that_would_overflow_espeak_is_spoken_without_a_fault(served, unit, count):
    """The tiny voice speaks these minutes of text, since the hazard lies before the network."""
    async with Client(served.nats) as client:
        assert len(await samples_of(client.speak("mine", unit * count, voice="tiny", seed=3))) > 2000


def test_a_damaged_voice_is_named(tiny, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(tiny.read_bytes()[:5000])
    shutil.copy(f"{tiny}.json", tmp_path / "cut.onnx.json")
    with pytest.raises(SetupError, match=r"cut\.onnx does not load"):
        adapter.load(ModelSpec("mine", str(tmp_path)))
