"""Makes and checks client secrets, with which a web page opens /v1/realtime without an API key.

A secret holds its own expiry and settings, so gateways share nothing but their API keys.
"""

import base64
import hashlib
import json
import secrets
import time
import zlib
from collections.abc import Sequence
from typing import Any

from itsdangerous import BadSignature, Signer

from omnibus import OmnibusError
from omnibus.errors import invalid_field

PREFIX = "ek_"
MAX_SESSION_BYTES = 64 * 1024
# A WebSocket's handshake, and nginx, allow 8 KiB a header. A browser puts other subprotocols in the same one.
MAX_SECRET_CHARACTERS = 7800
_NONCE_BYTES = 9  # This makes each secret differ from the others.


class ClientSecrets:
    """A gateway with no keys is open to all. It signs with the empty key, only to carry the settings."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._signers = {key: _derive_signer(key) for key in keys or [""]}
        self._keys = {key_id: key for key, (key_id, _) in self._signers.items()}

    def create(self, key: str, session: dict[str, Any], expires_at: int) -> str:
        key_id, signer = self._signers.get(key) or self._signers[""]
        text = json.dumps(session, ensure_ascii=False, separators=(",", ":")).encode()
        packed = base64.urlsafe_b64encode(zlib.compress(text)).decode().rstrip("=")
        secret = signer.sign(f"{PREFIX}{key_id}.{expires_at}.{secrets.token_urlsafe(_NONCE_BYTES)}.{packed}")
        if len(text) > MAX_SESSION_BYTES or len(secret) > MAX_SECRET_CHARACTERS:
            problem = (
                f"It must compress into a secret of {MAX_SECRET_CHARACTERS:,} characters, as 5,000 bytes of "
                "JSON always do. Send long instructions or tools in `session.update`."
            )
            raise invalid_field("session", problem)
        return secret.decode()

    def redeem(self, secret: str) -> tuple[str, dict[str, Any]]:
        """Return the API key that asked for the secret, and the secret's settings."""
        try:
            key = self._keys[secret.removeprefix(PREFIX).partition(".")[0]]
            _, expires_at, _, packed = self._signers[key][1].unsign(secret).split(b".")
            if time.time() >= int(expires_at):
                raise OmnibusError("invalid_api_key", "This client secret has expired. Ask for a new one.")
            # Anyone can sign with the empty key, so the contents are checked too.
            text = zlib.decompressobj().decompress(
                base64.urlsafe_b64decode(packed + b"=="), MAX_SESSION_BYTES
            )
            if isinstance(session := json.loads(text), dict):
                return key, session
        except (KeyError, BadSignature, ValueError, RecursionError, zlib.error):
            pass
        problem = "This client secret is damaged, or this gateway lacks the API key that asked for it."
        raise OmnibusError("invalid_api_key", problem)


def _derive_signer(key: str) -> tuple[str, Signer]:
    """Return a public id and a signer. A secret lets its holder test guesses at the key, so this is slow."""
    derived = hashlib.scrypt(key.encode(), salt=b"omnibus client secret", n=2**14, r=8, p=1, dklen=40)
    return derived[32:].hex(), Signer(derived[:32], key_derivation="none", digest_method=hashlib.sha256)
