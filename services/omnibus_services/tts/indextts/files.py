"""Finds an IndexTTS checkpoint on disk or downloads it, with the networks that others publish."""

from pathlib import Path

from omnibus_services.checkpoints import checkpoint_files, network_folder
from omnibus_services.hub import Checkpoint
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_options import FrameOptions

REPOSITORY = "IndexTeam/IndexTTS-2.5"
CONFIG, STATISTICS, QWEN = "config.yaml", "wav2vec2bert_stats.pt", "qwen0.6bemo4-merge"
RANKS, PIECES = "multilingual_zh_ja_yue_char_del.tiktoken", "bpe.model"  # Version 2 has the second.
BIGVGAN = "bigvgan_generator.pt"
_BUNDLED = "hf_cache"  # The makers' own program keeps the others' networks in this subfolder.

Options = FrameOptions


def fetch(spec: ModelSpec) -> Path:
    source = REPOSITORY if spec.source == "indextts" else spec.source
    (tokenizer,) = Checkpoint(source, CONFIG).require(RANKS, PIECES)
    names = [tokenizer, "gpt.pth", "s2mel.pth", STATISTICS, "feat1.pt", "feat2.pt"]
    names += [f"{QWEN}/{name}" for name in ("config.json", "tokenizer_config.json", "tokenizer.json")]
    names += [f"{QWEN}/model.safetensors", *(["codec.pth"] if tokenizer == RANKS else [])]
    optional = [f"{QWEN}/{name}" for name in ("chat_template.jinja", "generation_config.json")]
    folder = checkpoint_files(source, *names, config=CONFIG, optional=optional)
    for find in (w2v_bert_folder, bigvgan_folder, campplus_file, codec_file):
        find(folder)
    return folder


def is_version_2(folder: Path) -> bool:
    return not (folder / RANKS).is_file()


def w2v_bert_folder(folder: Path) -> Path:
    return network_folder(_source(folder, "w2v-bert-2.0", "facebook/w2v-bert-2.0"))


def bigvgan_folder(folder: Path) -> Path:
    source = _source(folder, "bigvgan", "nvidia/bigvgan_v2_22khz_80band_256x")
    return checkpoint_files(source, "config.json", BIGVGAN)


def campplus_file(folder: Path) -> Path:
    return _file(folder, "campplus_cn_common.bin", "funasr/campplus", "campplus_cn_common.bin")


def codec_file(folder: Path) -> Path:
    if not is_version_2(folder):
        return folder / "codec.pth"
    bundled = "semantic_codec_model.safetensors"
    return _file(folder, bundled, "amphion/MaskGCT", "semantic_codec/model.safetensors")


def _source(folder: Path, bundled: str, repository: str) -> str:
    return str(path) if (path := folder / _BUNDLED / bundled).is_dir() else repository


def _file(folder: Path, bundled: str, repository: str, name: str) -> Path:
    if (folder / _BUNDLED / bundled).is_file():
        return checkpoint_files(str(folder / _BUNDLED), bundled) / bundled
    return checkpoint_files(repository, name, config=name) / name
