"""Tokenizes prompts so that a caller's text is never taken for a special token."""

import base64
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tiktoken
from tokenizers import Tokenizer

from omnibus.errors import SetupError
from omnibus_services.spec import explain_load_errors


class TagTokenizer:
    def __init__(
        self, encode_plain: Callable[[str], list[int]], tags: Mapping[str, int], open_tags: str
    ) -> None:
        """A tag is a special token. A caller's text may contain only the tags that match `open_tags`."""
        self._encode_plain, self._tags = encode_plain, tags
        self._open_tags = _any_of([tag for tag in tags if re.fullmatch(open_tags, tag)])

    def __contains__(self, tag: str) -> bool:
        return tag in self._tags

    def tag_id(self, tag: str) -> int:
        if tag not in self._tags:
            raise SetupError(f"The checkpoint's tokenizer lacks {tag}. Download it again.")
        return self._tags[tag]

    def encode(self, text: str) -> list[int]:
        tokens = []
        for index, piece in enumerate(self._open_tags.split(text)):
            tokens += [self._tags[piece]] if index % 2 else self._encode_plain(piece)
        return tokens

    def encode_template(self, template: str, **texts: str) -> list[int]:
        """Every <|...|> or <...> in `template` is a tag. `texts` fill its {fields} as plain text."""
        tokens = []
        for index, piece in enumerate(re.split(r"(<[^<>\s]+>)", template)):
            tokens += [self.tag_id(piece)] if index % 2 else self.encode(piece.format(**texts))
        return tokens


class PromptTokenizer(TagTokenizer):
    """Reads the text of a `tokenizer.json`."""

    def __init__(self, tokenizer_json: str | bytes, open_tags: str = "(?!)") -> None:
        settings = json.loads(tokenizer_json)
        bare: dict[str, object] = {
            "added_tokens": [],
            "truncation": None,
            "padding": None,
            "post_processor": None,
        }
        tokenizer = Tokenizer.from_str(json.dumps(settings | bare))
        tags = {tag["content"]: tag["id"] for tag in settings["added_tokens"]}
        super().__init__(lambda text: tokenizer.encode(text).ids, tags, open_tags)


class RanksTokenizer(TagTokenizer):
    """Encodes with tiktoken's ranks. `pattern` splits the text into the pieces that are merged."""

    def __init__(
        self, ranks: dict[bytes, int], pattern: str, tags: Mapping[str, int], open_tags: str = "(?!)"
    ) -> None:
        if any(bytes([byte]) not in ranks for byte in range(256)):  # tiktoken would panic in a request.
            raise SetupError("The checkpoint's tokenizer lacks some of the 256 bytes. Download it again.")
        encoding = tiktoken.Encoding("ranks", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        super().__init__(encoding.encode_ordinary, tags, open_tags)


def read_ranks(path: Path) -> dict[bytes, int]:
    """Read a tiktoken file. tiktoken's own loader would keep a copy, and not notice when the file changes."""
    with explain_load_errors(path, "tokenizer"):
        lines = (line.split() for line in path.read_bytes().splitlines() if line)
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def _any_of(tags: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")


def unwrap_tokenizer(tokenizer: Any) -> Any:
    """Return the `tokenizers` object inside, without the truncation and padding left on from training."""
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer.backend_tokenizer
