"""Finds a GLM-TTS checkpoint and its speaker encoder on disk, or downloads them."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_files
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "zai-org/GLM-TTS"
FLOW_CONFIG, TEXT_TOKENIZER = "flow/config.yaml", "vq32k-phoneme-tokenizer"
_CAMPPLUS = "campplus.onnx"


class Options(FrameOptions):
    # The checkpoint lacks CAM++, which its makers keep with their code. This hub id or folder has the file.
    speaker_encoder: str = "FunAudioLLM/CosyVoice-300M"


def fetch(spec: ModelSpec) -> Path:
    folder = checkpoint_files(
        REPOSITORY if spec.source == "glm-tts" else spec.source,
        "llm/config.json",
        "llm/model*.safetensors",
        "flow/flow.pt",
        "hift/hift.pt",
        "speech_tokenizer/config.json",
        "speech_tokenizer/model.safetensors",
        f"{TEXT_TOKENIZER}/tokenizer.model",
        f"{TEXT_TOKENIZER}/tokenizer_config.json",
        config=FLOW_CONFIG,
        optional=["llm/model.safetensors.index.json", f"frontend/{_CAMPPLUS}"],
    )
    speaker_encoder_folder(folder, Options.model_validate(spec.options))
    return folder


def speaker_encoder_folder(checkpoint: Path, options: Options) -> Path:
    if (bundled := checkpoint / "frontend" / _CAMPPLUS).is_file():
        return bundled.parent
    return checkpoint_files(options.speaker_encoder, _CAMPPLUS, config=_CAMPPLUS)
