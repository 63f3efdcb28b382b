"""Checks the upstream server's URL and API key. There are no files to download."""

import os
import re

from pydantic import BaseModel

from omnibus.errors import SetupError
from omnibus_services.spec import ModelSpec

KEY_VARIABLE = "THINKER_API_KEY"


class Options(BaseModel):
    model: str | None = None  # This is the model's name on the upstream server.
    api_key_variable: str | None = None  # Naming a variable keeps the key out of stack files.


def fetch(spec: ModelSpec) -> dict[str, str]:
    """Check the spec, and return the headers for each request."""
    if not spec.source.startswith(("http://", "https://")):
        raise SetupError(f"{spec.name}: the source must be a server's URL, such as http://127.0.0.1:8080/v1.")
    # Credentials would become part of the model's name, and so appear in every log.
    if re.match(r"\w+://[^/]*@", spec.source):
        raise SetupError(f"Take the credentials out of the thinker's URL, and set {KEY_VARIABLE}.")
    variable = Options.model_validate(spec.options).api_key_variable
    key = os.environ.get(variable or KEY_VARIABLE)
    if variable and not key:
        raise SetupError(f"{spec.name}: set {variable} to the server's API key.")
    return {"Authorization": f"Bearer {key}"} if key else {}
