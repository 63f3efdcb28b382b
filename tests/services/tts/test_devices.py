"""Every network runs in 8 bits, and as on a GPU: in bfloat16, with no host sync, at its published size."""

import torch

from tests.support.checkpoints.layouts import hollow_out_checkpoints
from tests.support.engines import core_of
from tests.support.families import VOICED_NETWORKS, each_kind, having
from tests.support.hardware import each_device
from tests.support.speaking import synthesize
from tests.support.texts import EIGHT
from tests.support.traits import Codec
from tests.support.tts_internals import adapter_of, decode_sentence, model_of
from tests.support.tts_stages import (
    build_utterance,
    fresh_stage,
    load_on_meta,
    load_stage,
    short_request,
    step_on_meta,
    tiny_checkpoint,
)


@torch.inference_mode()
def run_prefill(adapter):
    core, utterance = core_of(adapter.engine), build_utterance(adapter, input=EIGHT[0])
    tokens = len(utterance.keys)
    with core.scratch_attention(0, tokens) as attention:
        device, join = attention.positions.device, core._prefill_runner._join
        inputs = {name: join([tensor]).to(device) for name, tensor in utterance.prompt.items()}
        return model_of(adapter).read(attention, **inputs).flatten(0, 1)[:tokens]


@torch.inference_mode()
def run_codec(adapter, kind):
    codec = adapter.codec
    if kind.codec_output:
        return kind.codec_output(codec)
    if kind.codec is Codec.SENTENCE:
        return decode_sentence(adapter, torch.arange(3.0)[:, None].expand(-1, kind.step_width))
    codec.conv_state.restore(0)
    zero = torch.tensor([0], device=codec.conv_state.placement.device)
    frames = torch.arange((3.0 + codec.lag) * codec.frame_width).view(1, -1, codec.frame_width) % 5
    return codec.decode(zero, zero, frames.to(zero.device))


def relative_error(actual, exact):
    return float((actual.float().cpu() - exact).norm() / exact.norm())


@each_kind(VOICED_NETWORKS)
@each_device
async def test_in_bfloat16_the_prefill_and_the_codec_stay_near_float32(kind, device):
    stage = load_stage(tiny_checkpoint(kind), device, "bfloat16", warm_up=True, max_batch=8, max_context=512)
    assert (await synthesize(stage, short_request(kind))).samples.std() > 0.01
    narrow, exact = adapter_of(stage), adapter_of(fresh_stage(kind))
    assert relative_error(run_prefill(narrow), run_prefill(exact)) < 0.15
    assert relative_error(run_codec(narrow, kind), run_codec(exact, kind)) < 0.15


@each_kind(VOICED_NETWORKS)
def test_in_a_cpus_default_dtype_the_prefill_stays_near_float32(kind):
    default, exact = (adapter_of(fresh_stage(kind, ends=False, dtype=dtype)) for dtype in ("auto", "float32"))
    assert relative_error(run_prefill(default), run_prefill(exact)) < 0.15


@each_kind(VOICED_NETWORKS)
def test_no_graphed_pass_syncs_with_the_host(kind):
    adapter = load_on_meta(tiny_checkpoint(kind), True, max_batch=4, max_context=512, cache_megabytes=100)
    assert step_on_meta(adapter, kind).shape == (3, 1 + kind.step_width)


@each_kind(having("billions"))
def test_a_checkpoint_of_the_published_size_loads_strictly(monkeypatch, tmp_path, kind):
    files = hollow_out_checkpoints(monkeypatch)
    adapter = load_on_meta(kind.build(tmp_path, size="real"), graphs=False, cache_megabytes=1e4)
    assert (
        round(sum(tensor.numel() for file in files.values() for tensor in file.values()) / 1e9, 1)
        == kind.billions
    )
    assert adapter.engine.sample_rate == kind.sample_rate
    assert adapter.capabilities.codec_frame_rate == kind.frame_rate
