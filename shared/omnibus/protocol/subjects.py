"""Defines the names that Omnibus uses on a broker."""

import re
import secrets

from omnibus.errors import SetupError, invalid_field

DEFAULT_NAMESPACE = "omnibus"
# A broker closes the connection of whoever writes a protocol line over 4 KiB, so names are bounded.
MAX_NAME_LENGTH = 256
_MAX_INBOX_BYTES = 1024


def check_namespace(namespace: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", namespace):
        raise SetupError(f"The namespace {namespace!r} must be 1 to 64 letters, digits, '-' or '_'.")
    return namespace


def model_token(name: str) -> str:
    """Return a model's name as a token of a subject."""
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise invalid_field("model", f"A name has 1 to {MAX_NAME_LENGTH} characters.")
    return re.sub(r"[^a-z0-9-]", "_", name.lower())


def run_subject(namespace: str, stage: str, model: str) -> str:
    return f"{namespace}.run.{stage}.{model_token(model)}"


def replicas_subject(namespace: str, stage: str, token: str) -> str:
    """Return the subject on which a model's workers announce themselves."""
    return f"{namespace}.replicas.{stage}.{token}"


def new_job_subject(namespace: str) -> str:
    return f"{namespace}.job.{secrets.token_hex(16)}"


def is_job_subject(namespace: str, subject: str) -> bool:
    return bool(re.fullmatch(rf"{namespace}\.job\.[0-9a-f]{{32}}", subject))


def manager_subject(namespace: str, manager_id: str) -> str:
    """Return the subject on which one manager takes orders from the others."""
    return f"{namespace}.manager.{manager_id}"


def routing_subject(namespace: str, step: str) -> str:
    """Return the subject on which gateways are told to read their stack file again."""
    return f"{namespace}.routing.{step}"


def metrics_subject(namespace: str) -> str:
    return f"{namespace}.metrics"


def is_inbox(subject: str) -> bool:
    """Return whether a reply may be sent to `subject`.

    A broker rewrites an inbox of another account to one that starts with `_R_`.
    """
    tokens = subject.split(".")
    return (
        (tokens[0].startswith("_INBOX") or tokens[0] == "_R_")
        and not {"", "*", ">"} & set(tokens)
        and subject.isprintable()
        and " " not in subject
        and len(subject.encode()) <= _MAX_INBOX_BYTES
    )
