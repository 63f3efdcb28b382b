"""Tiny TTS checkpoints and their stages, each built once in a process, and requests that suit each kind."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from importlib import import_module
from unittest.mock import patch

import torch

from omnibus import Client, SpeechRequest
from omnibus_services.engine.loading.device import Placement, choose_placement
from omnibus_services.registry import family_of
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.spec import ModelSpec
from omnibus_services.tts import frame_loader
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.tts.stage import SpeechStage
from omnibus_services.voices.reference_cache import ReferenceCache
from omnibus_services.voices.voice import Voice
from tests.support.checkpoints.folders import make_folder
from tests.support.engines import run_blank_passes
from tests.support.reference_audio import make_reference_audio
from tests.support.texts import EIGHT
from tests.support.tts_internals import adapter_of, clear_caches, graph_runners_of, runners_of


@cache
def _build(kind, ends):
    return kind.build(make_folder(), ends=ends)


def tiny_checkpoint(kind, ends=True):
    """Return a checkpoint that no test may change. Unless it `ends`, it speaks up to its frame limit."""
    return _build(kind, ends)


def copy_checkpoint(kind, folder):
    return shutil.copytree(tiny_checkpoint(kind), folder / "copy")


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def load_stage(source, device="cpu", dtype="float32", graphs=False, warm_up=False, **options):
    """Load a stage of the caller's own through the registry. With `graphs`, a CPU pads as a GPU does."""

    def place(*arguments, **keywords):
        return replace(choose_placement(*arguments, **keywords), graphs=True)

    spec = ModelSpec("model", str(source), device, dtype, options=options)
    with ExitStack() as patches:
        if graphs:
            patches.enter_context(patch.object(frame_loader, "choose_placement", place))
        if not warm_up:
            patches.enter_context(patch.object(FrameAdapter, "warm_up"))
        return family_of(spec.source).load(spec, Client())


@cache
def _load_adapter(kind, ends, dtype):
    return adapter_of(load_stage(tiny_checkpoint(kind, ends), dtype=dtype))


def fresh_stage(kind, ends=True, dtype="float32"):
    """Return a new stage with empty caches, on an adapter that every earlier stage of this kind shares."""
    clear_caches(adapter := _load_adapter(kind, ends, dtype))
    return SpeechStage(adapter, Client())


def load_on_meta(folder, graphs, kernels=frozenset(), **options):
    """Load an adapter on the meta device, where reading a value raises, as does an operand on the host."""
    family = family_of(str(folder))
    placement = Placement(torch.device("meta"), torch.bfloat16, graphs, kernels=kernels)
    module = import_module(f"{family.package}.adapter")
    with patch.object(module, "load_frame_adapter", lambda adapter_class, *_: adapter_class):
        adapter_class = module.load(ModelSpec("model", str(folder)))
    return adapter_class("model", folder, placement, family.options(**options))


def step_on_meta(adapter, kind):
    """Run a prefill, a decode step of three rows and the codec, and return the step's output."""
    rows, decoder = run_blank_passes(adapter.engine, [5, 300, 7]), runners_of(adapter)[2]
    assert rows.is_meta
    if kind.codec_uses_graphs:
        packed = torch.zeros(3, 16 + 8 * adapter.codec.frame_width, dtype=torch.uint8)
        audio = graph_runners_of(decoder)[2](packed)
        assert audio.is_meta
        assert audio.shape == (3, 2 * adapter.codec.frame_samples)
    return rows


def voice_fields(kind, voice=0):
    """Return the fields that select one of two voices: clones where it can clone, or else its own."""
    if not kind.reference_rate:
        return {"voice": kind.voices[voice]}
    audio = make_reference_audio(kind.reference_rate, 1.3 + voice, 140 + 60 * voice)
    return {"ref_audio": audio, "ref_text": "Ah."}


def voiced_request(kind, voice=0, **fields):
    return {"input": EIGHT[0], "seed": 1, "max_new_tokens": 4} | voice_fields(kind, voice) | fields


def short_request(kind, **fields):
    """Return a request of three frames, with reference audio only for a kind that needs it."""
    voice = voice_fields(kind) if kind.needs_reference else {}
    return {"input": "Hi.", "seed": 1, "max_new_tokens": 3} | dict(kind.required_fields) | voice | fields


async def encode_reference(stage, ref_audio, ref_text=None, **fields):
    """Return the features that the stage's model takes from reference audio."""
    encoder = ReferenceCache(adapter_of(stage).cloner, Scheduler())
    voice = await encoder.encode(
        SpeechRequest(input="", **fields), Voice(sample=ref_audio, ref_text=ref_text)
    )
    return voice.features


def build_utterance(adapter, request=(), **fields):
    """Return the utterance of a request's first segment, in the model's first voice."""
    request = SpeechRequest(**dict(request, **fields))
    voice = Voice(next(iter(adapter.capabilities.supported_speakers), None), ref_text=request.ref_text)
    return adapter.utterance(request, voice, request.input)


def prompt_of(stage, request=(), **fields):
    """Return what stands at each position of the prompt of a request's first segment."""
    return build_utterance(adapter_of(stage), request, **fields).keys
