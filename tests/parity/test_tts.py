"""Each frame model gives the waveforms that its reference implementation gave on the same tiny checkpoint."""

from contextlib import aclosing

import numpy as np
import pytest

from omnibus import Audio
from tests.parity.recorded import CASES, STRIDE, distance_from_recording, kind_of, recording
from tests.support.broken_tensors import reverse_tensor
from tests.support.families import FRAME_KINDS, NETWORKS
from tests.support.speaking import difference, synthesize
from tests.support.tts_stages import fresh_stage, load_stage, tiny_checkpoint

# Each of these cases must notice a fault in each of its tensors.
BROKEN = {
    "a speaker": [
        "talker.model.layers.1.self_attn.k_norm.weight",
        "talker.code_predictor.lm_head.14.weight",
        "decoder.decoder.2.block.3.act1.beta",
    ],
    "a vector": ["speaker_encoder.fc.weight"],
    "a clone": ["encoder.downsample.conv.weight"],
    "plain": [
        "residual_lm.layers.0.mlp.up_proj.weight",
        "feat_decoder.estimator.delta_time_mlp.linear_1.bias",
        "decoder.model.4.block.0.alpha",
    ],
    "a reference": ["encoder.fc_mu.weight_v"],
    "Higgs v2, to its end": [
        "model.layers.0.audio_mlp.up_proj.weight",
        "acoustic_decoder.block.2.res_unit3.conv1.weight",
    ],
    "Higgs v2, a clone": ["semantic_model.feature_projection.projection.weight"],
    "Higgs v3, a tag": ["body.layers.1.self_attn.o_proj.weight", "fc2.weight"],
    "Higgs v3, a sample alone": ["fc.weight"],
    "Voxtral, guided": [
        "model.layers.0.self_attn.k_proj.weight",
        "acoustic_transformer.time_projection.weight",
        "decoder_blocks.3.layers.1.self_attn.v_proj.weight",
    ],
    "Ming, to its end": [
        "linear_proj_audio.word_embedder.weight",
        "flowloss.cfm.model.t_embedder.time_mlp.2.weight",
        "decoder.decoder.layers.1.self_attn.q_proj.weight",
    ],
    "Ming, a vector": ["spk_head.weight"],
    "Ming, a clone": ["encoder.cls_embed"],
    "Fish, to its end": [
        "text_model.model.layers.0.self_attn.qkv_proj.weight",
        "audio_decoder.layers.1.mlp.up_proj.weight",
        "quantizer.upsample.1.1.pwconv1.weight",
    ],
    "Fish, a clone": ["quantizer.downsample.0.0.conv.weight"],
    "MOSS delay, a clone": ["emb_ext.5.weight", "encoder.3.transformer.layers.0.mlp.up_proj.weight"],
    "MOSS local, a clone": [
        "local_transformer.layers.0.self_attn.qkv_proj.weight",
        "decoder.2.transformer.layers.0.self_attn.o_proj.weight",
    ],
    "CosyVoice3, tags": [
        "llm.model.model.layers.0.self_attn.v_proj.weight",
        "spk_embed_affine_layer.weight",
        "decoder.estimator.transformer_blocks.1.attn.to_k.weight",
        "f0_predictor.classifier.weight",
    ],
}


def test_every_kind_has_a_recording_and_every_network_a_broken_tensor():
    assert set(map(kind_of, CASES)) == set(FRAME_KINDS)
    assert set(map(kind_of, BROKEN)) >= set(NETWORKS)


@pytest.mark.parametrize("case", CASES)
async def test_the_waveform_is_that_of_the_reference_implementation(case):
    speech = await synthesize(fresh_stage(kind_of(case)), CASES[case][1])
    assert recording(case).std() > 0.01
    assert distance_from_recording(speech.samples, case) < 1e-4
    if case.endswith("to its end"):
        assert speech.end.finish_reason == "stop"


@pytest.mark.parametrize(("case", "tensor"), [(case, tensor) for case in BROKEN for tensor in BROKEN[case]])
async def test_a_broken_tensor_changes_the_waveform(monkeypatch, case, tensor):
    reverse_tensor(monkeypatch, tensor)
    frames = await load_stage(tiny_checkpoint(kind_of(case))).accept(CASES[case][1], None)
    assert await departs_from_recording(frames, case)


async def departs_from_recording(frames, case):
    """Read a stream only until it is more than 1e-3 from the recording, or ends at another length."""
    expected, samples = recording(case), np.zeros(0, np.float32)
    async with aclosing(frames):
        async for frame in frames:
            if isinstance(frame, Audio):
                samples = np.concatenate([samples, frame.samples])
                kept = samples[::STRIDE]
                if difference(kept, expected[: len(kept)]) > 1e-3:
                    return True
    return len(samples[::STRIDE]) != len(expected)
