"""What the tests of every family need to know of GLM-TTS."""

from tests.families.glm_tts import checkpoint
from tests.support.traits import COLD, WHOLE, Codec, Head, Published, Traits, clip

KINDS = (
    Traits(
        name="GLM-TTS",
        family="glm-tts",
        build=checkpoint.checkpoint,
        sample_rate=24_000,
        head=Head.SINGLE_TOKEN,
        codec=Codec.SENTENCE,
        frame_rate=25,
        step_width=1,
        batch_frames=tuple(range(12, 4, -1)),  # Its streams share a codec call when they end together.
        reference_rate=24_000,
        needs_reference=True,
        library="glm_tts.library",
        http_case="GLM-TTS, English",
        billions=2.2,
        repositories=("zai-org/GLM-TTS", "FunAudioLLM/CosyVoice-300M"),
        published_apart=(("frontend/campplus.onnx", "FunAudioLLM/CosyVoice-300M", "campplus.onnx"),),
        subfolders=("llm", "flow", "hift", "speech_tokenizer", "frontend"),
        cached_file="flow/flow.pt",
    ),
)
# These have hiss, since an empty mel band holds only the FFT's rounding, which differs between CPUs.
_REQUEST = COLD | {"seed": 5} | clip(24_000, hiss=0.05)
CASES = {
    "GLM-TTS, English": (
        "GLM-TTS",
        _REQUEST
        | {"input": "Good—you’re a well-known (good) dog ,with 21 bones!", "ref_text": "Ah! It's Ann"},
    ),
    "GLM-TTS, Chinese": (
        "GLM-TTS",
        _REQUEST | {"input": "噢，这是《Good Day》：α 与“β”——花12.5元好吗？", "ref_text": "你好咯；我是2号"},
    ),
    "GLM-TTS, to its end": ("GLM-TTS", _REQUEST | WHOLE | clip(24_000, 1.2, hiss=0.05)),
}
BROKEN = {
    "GLM-TTS, English": [
        "model.layers.0.self_attn.k_proj.weight",
        "model.encoder.layers.1.self_attn.k_proj.weight",
        "estimator.text_emb_layer.text_blocks.3.grn.gamma",
        "estimator.layers.0.k_proj.weight",
        "f0_predictor.classifier.weight",
    ],
}
PUBLISHED = {
    "GLM-TTS": Published(
        {
            f"{part}/config.{form}": f"published/glm-tts/{part}.config.{form}"
            for part, form in (("llm", "json"), ("speech_tokenizer", "json"), ("flow", "yaml"))
        }
    ),
}
