"""Decides which generated tokens are text, and which are codes for another stage."""

from torch import Tensor

from omnibus.protocol.frames import Codes


class TokenRouter:
    """Routes a reply's tokens to text or to `Codes` frames. This base class treats every token as text."""

    # This vocabulary mask restricts the next token. A router that ever has one must have one from the start.
    allowed_tokens: Tensor | None = None
    tokens_needed = 1  # The output in progress needs at least this many more tokens to finish.
    done = False
    skips_special_tokens = True

    def is_text(self, token: int) -> bool:
        return True

    def route(self, token: int) -> list[Codes]:
        return []

    def finish(self) -> list[Codes]:
        return []
