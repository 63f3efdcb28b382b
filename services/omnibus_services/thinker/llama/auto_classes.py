"""Loads the config and the tokenizer that transformers' auto classes would, and remembers their choices.

`LlamaConfig` imports accelerate, sympy and torch's distributed tensors, which take over a second and 70 MB.
`AutoTokenizer` makes one too. So only a checkpoint's first start runs the auto classes.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from platformdirs import user_cache_path


def load_config_and_tokenizer(folder: Path) -> tuple[Any, Any]:
    """The config is of the base class, with all the values of the architecture's class, defaults too."""
    record = user_cache_path("omnibus") / "configs" / f"{_fingerprint(folder)}.json"
    try:
        values, tokenizer_class = json.loads(record.read_bytes())
    except (OSError, ValueError):  # A record that was cut short is no JSON.
        values = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        with suppress(OSError):  # A cache that is read-only or full still serves.
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps([values, type(tokenizer).__name__]))
    else:
        tokenizer = getattr(transformers, tokenizer_class).from_pretrained(folder, trust_remote_code=False)
    return transformers.PreTrainedConfig.from_dict(values), tokenizer


def _fingerprint(folder: Path) -> str:
    """This changes with transformers' version and with any file of the checkpoint."""
    stats = {file.name: file.stat() for file in sorted(folder.iterdir()) if file.is_file()}
    files = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
    return hashlib.sha256(repr((transformers.__version__, folder.resolve(), files)).encode()).hexdigest()
