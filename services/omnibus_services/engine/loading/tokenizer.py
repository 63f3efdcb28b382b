"""Prompts as tokens, with a caller's text never taken for one of the model's tags."""

import json
import re
from typing import Any

from tokenizers import Tokenizer

from omnibus.errors import SetupError


class Spelling:
    def __init__(self, described: str | bytes, open_tags: str = "(?!)") -> None:
        """`described` is a tokenizer.json. A caller may use those of its tags that match `open_tags`."""
        settings = json.loads(described)
        self._tags: dict[str, int] = {tag["content"]: tag["id"] for tag in settings["added_tokens"]}
        bare: dict[str, object] = {
            "added_tokens": [],
            "truncation": None,
            "padding": None,
            "post_processor": None,
        }
        self._tokenizer = Tokenizer.from_str(json.dumps(settings | bare))
        self._open = _any_of([tag for tag in self._tags if re.fullmatch(open_tags, tag)])

    def __contains__(self, tag: str) -> bool:
        return tag in self._tags

    def tag(self, tag: str) -> int:
        if tag not in self._tags:
            raise SetupError(f"The checkpoint's tokenizer lacks {tag}. Download it again.")
        return self._tags[tag]

    def text(self, text: str) -> list[int]:
        tokens = []
        for index, piece in enumerate(self._open.split(text)):
            tokens += [self._tags[piece]] if index % 2 else self._tokenizer.encode(piece).ids
        return tokens

    def filled(self, template: str, **texts: str) -> list[int]:
        """Every <|...|> or <...> in `template` is a tag. `texts` go into its {fields}."""
        tokens = []
        for index, piece in enumerate(re.split(r"(<[^<>\s]+>)", template)):
            tokens += [self.tag(piece)] if index % 2 else self.text(piece.format(**texts))
        return tokens


def _any_of(tags: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")


def plain_tokenizer(tokenizer: Any) -> Any:
    """The one inside transformers', without the cutting and padding that its training may have left on."""
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer.backend_tokenizer
