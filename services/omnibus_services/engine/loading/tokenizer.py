"""Tokenizes prompts so that a caller's text is never taken for a special token."""

import json
import re
from typing import Any

from tokenizers import Tokenizer

from omnibus.errors import SetupError


class PromptTokenizer:
    def __init__(self, tokenizer_json: str | bytes, open_tags: str = "(?!)") -> None:
        """A tag is a special token. A caller's text may contain only the tags that match `open_tags`."""
        settings = json.loads(tokenizer_json)
        self._tags: dict[str, int] = {tag["content"]: tag["id"] for tag in settings["added_tokens"]}
        bare: dict[str, object] = {
            "added_tokens": [],
            "truncation": None,
            "padding": None,
            "post_processor": None,
        }
        self._tokenizer = Tokenizer.from_str(json.dumps(settings | bare))
        self._open_tags = _any_of([tag for tag in self._tags if re.fullmatch(open_tags, tag)])

    def __contains__(self, tag: str) -> bool:
        return tag in self._tags

    def tag_id(self, tag: str) -> int:
        if tag not in self._tags:
            raise SetupError(f"The checkpoint's tokenizer lacks {tag}. Download it again.")
        return self._tags[tag]

    def encode(self, text: str) -> list[int]:
        tokens = []
        for index, piece in enumerate(self._open_tags.split(text)):
            tokens += [self._tags[piece]] if index % 2 else self._tokenizer.encode(piece).ids
        return tokens

    def encode_template(self, template: str, **texts: str) -> list[int]:
        """Every <|...|> or <...> in `template` is a tag. `texts` fill its {fields} as plain text."""
        tokens = []
        for index, piece in enumerate(re.split(r"(<[^<>\s]+>)", template)):
            tokens += [self.tag_id(piece)] if index % 2 else self.encode(piece.format(**texts))
        return tokens


def _any_of(tags: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")


def unwrap_tokenizer(tokenizer: Any) -> Any:
    """Return the `tokenizers` object inside, without the truncation and padding left on from training."""
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer.backend_tokenizer
