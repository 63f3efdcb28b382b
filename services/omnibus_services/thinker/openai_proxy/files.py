"""A server has no files, so there is only its address and its key to check."""

import os
import re

from pydantic import BaseModel

from omnibus.errors import SetupError
from omnibus_services.spec import ModelSpec

KEY_VARIABLE = "THINKER_API_KEY"


class Options(BaseModel):
    model: str | None = None  # its name on that server
    api_key_variable: str | None = None  # names the key, which so stays out of stack files


def fetch(spec: ModelSpec) -> dict[str, str]:
    """The headers for each request."""
    if not spec.source.startswith(("http://", "https://")):
        raise SetupError(f"{spec.name}: the source must be a server's URL, such as http://127.0.0.1:8080/v1.")
    if re.match(r"\w+://[^/]*@", spec.source):  # it would be in the model's name, and so in every log
        raise SetupError(f"Take the credentials out of the thinker's URL, and set {KEY_VARIABLE}.")
    variable = Options.model_validate(spec.options).api_key_variable
    key = os.environ.get(variable or KEY_VARIABLE)
    if variable and not key:
        raise SetupError(f"{spec.name}: set {variable} to the server's API key.")
    return {"Authorization": f"Bearer {key}"} if key else {}
