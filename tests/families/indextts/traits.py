"""What the tests of every family need to know of IndexTTS."""

from dataclasses import replace
from functools import partial

from tests.families.indextts import checkpoint
from tests.support.reference_audio import make_reference_audio
from tests.support.traits import COLD, WHOLE, Codec, Head, Published, Traits, clip

_APART = (
    ("hf_cache/w2v-bert-2.0", "facebook/w2v-bert-2.0", ""),
    ("hf_cache/bigvgan", "nvidia/bigvgan_v2_22khz_80band_256x", ""),
    ("hf_cache/campplus_cn_common.bin", "funasr/campplus", "campplus_cn_common.bin"),
)
LATEST = Traits(
    name="IndexTTS 2.5",
    family="indextts",
    build=partial(checkpoint.checkpoint, version=2.5),
    sample_rate=22_050,
    head=Head.SINGLE_TOKEN,
    codec=Codec.SENTENCE,
    frame_rate=22_050 / (2 * 1.72 * 256),
    step_width=1,
    length_step=256,
    batch_frames=tuple(range(12, 4, -1)),  # Its streams share the flow's calls when they end together.
    reference_rate=22_050,
    needs_reference=True,
    reads_transcript=False,
    reads_instructions=False,
    tagged_text="xing2 <going|G OW1 . IH0 NG>",
    library="indextts.library",
    http_case="IndexTTS 2.5, an emotion's scores",
    repositories=("IndexTeam/IndexTTS-2.5",),
    published_apart=_APART,
    subfolders=("qwen0.6bemo4-merge", "hf_cache/w2v-bert-2.0", "hf_cache/bigvgan"),
    cached_file="gpt.pth",
)
SECOND = replace(
    LATEST,
    name="IndexTTS 2",
    build=partial(checkpoint.checkpoint, version=2),
    frame_rate=22_050 / (1.72 * 256),
    tagged_text=None,
    http_case=None,  # One hub cannot hold both versions' w2v-BERT, which differ here.
    repositories=("IndexTeam/IndexTTS-2",),
    published_apart=(
        *_APART,
        ("hf_cache/semantic_codec_model.safetensors", "amphion/MaskGCT", "semantic_codec/model.safetensors"),
    ),
)
KINDS = (LATEST, SECOND)


def _case(kind, fields, **params):
    """It has hiss, since an empty mel band holds only the FFT's rounding, which differs between CPUs."""
    request = COLD | clip(22_050, 1.01, hiss=0.05) | {"seed": 5} | fields
    return kind.name, request | {"extra_params": COLD["extra_params"] | params}


CASES = {
    "IndexTTS 2.5, an emotion's scores": _case(
        LATEST,
        {"input": 'It\'s "2" (or so); <going|g ow1 . ih0 ng> Now...', "speed": 1.25},
        lang="en",
        emo_vector=[0.5, 0, 0, 0.25, 0, 0, 1, 0],
        emo_alpha=0.5,
    ),
    "IndexTTS 2.5, an emotion's text": _case(
        LATEST, {"input": "我有“12”个<行|xing2>！"}, use_emo_text=True, emo_text="Woe is me."
    ),
    "IndexTTS 2.5, Spanish": _case(LATEST, {"input": "Hola, 2.", "language": "es"}, text_normalization=False),
    "IndexTTS 2, to its end": _case(SECOND, WHOLE | {"input": "你好：it's ju3 一。"}),
    "IndexTTS 2, an emotion's recording": _case(
        SECOND, {"emo_audio": make_reference_audio(22_050, 1.2, 220, hiss=0.05)}, emo_alpha=0.7
    ),
}
BROKEN = {
    "IndexTTS 2.5, an emotion's scores": [
        "xvector.tdnn.linear.weight",
        "decoder.0.convnext.0.pwconv1.weight",
        "transformer.layers.2.skip_proj.weight",
        "wavenet.in_layers.1.weight_v",
        "ups.1.0.weight_v",
    ],
    "IndexTTS 2.5, an emotion's text": ["model.layers.0.self_attn.v_proj.weight"],
    "IndexTTS 2.5, Spanish": ["encoders.0.self_attn.linear_v.weight"],
    "IndexTTS 2, an emotion's recording": [
        "encoder.layers.16.final_layer_norm.bias",
        "encoder.0.embed.weight",
    ],
}
PUBLISHED = {
    kind.name: Published(
        {
            "config.yaml": f"published/indextts2/{config}",
            "hf_cache/bigvgan/config.json": "published/indextts2/bigvgan.config.json",
        }
    )
    for kind, config in ((LATEST, "config_v2_5.yaml"), (SECOND, "config.yaml"))
}
