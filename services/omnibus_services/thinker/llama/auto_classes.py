"""Loads the config and the tokenizer that transformers' auto classes make, and caches them on disk.

Those classes scan all of transformers' models, and `LlamaConfig` imports accelerate and sympy. That takes two
seconds and 70 MB, so only a checkpoint's first start does it.
"""

import json
from functools import partial
from pathlib import Path

import transformers
from transformers import PreTrainedConfig, TokenizersBackend

from omnibus_services.disk_cache import cached_folder


def load_config_and_tokenizer(folder: Path) -> tuple[PreTrainedConfig, TokenizersBackend]:
    """Both are of the base classes, and hold all that the architecture's own classes have worked out."""
    files = sorted([*folder.glob("*"), *folder.glob("additional_chat_templates/*")])
    sources = [folder / "config.json", *filter(Path.is_file, files)]
    recipe = [Path(__file__), Path(transformers.__file__)]  # The second has the version.
    with cached_folder("auto-classes", sources, recipe, partial(_save, folder)) as saved:
        config, settings = json.loads((saved / "settings.json").read_bytes())
        tokenizer = TokenizersBackend(tokenizer_file=str(saved / "tokenizer.json"), **settings)
    tokenizer.name_or_path = str(folder)
    return PreTrainedConfig.from_dict(config), tokenizer


def _save(folder: Path, into: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    settings = {name: getattr(tokenizer, name) for name in ("chat_template", "split_special_tokens")}
    (into / "settings.json").write_text(
        json.dumps([config.to_dict(), settings | tokenizer.special_tokens_map])
    )
    (into / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")
