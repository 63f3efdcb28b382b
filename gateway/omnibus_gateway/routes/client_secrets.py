"""Serves POST /v1/realtime/client_secrets."""

import time
from typing import Annotated, Any, Literal

from litestar import Request as HttpRequest
from litestar import post
from pydantic import Field

from omnibus.protocol.requests.base import FREE_FORM, Request
from omnibus_gateway.client_secrets import MAX_SESSION_BYTES, ClientSecrets
from omnibus_gateway.errors import ERROR_RESPONSES
from omnibus_gateway.middleware.auth import UNCOUNTED, extract_key
from omnibus_gateway.realtime.outbox import new_id
from omnibus_gateway.realtime.settings import Settings


class Expiry(Request):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=600, ge=10, le=7200, description="How long the secret can open a session.")


class ClientSecretBody(Request):
    expires_after: Expiry = Field(default_factory=Expiry)
    session: Annotated[dict[str, Any], FREE_FORM] = Field(
        default={}, description="The settings that a session opens with, as in `session.update`."
    )


@post(
    "/v1/realtime/client_secrets",
    status_code=200,
    request_max_body_size=MAX_SESSION_BYTES,
    summary="Make a short-lived secret that opens /v1/realtime, and nothing else",
    response_headers={"Cache-Control": "no-store"},
    responses=ERROR_RESPONSES,
    opt=UNCOUNTED,
)
async def create_client_secret(
    data: ClientSecretBody, request: HttpRequest[Any, Any, Any], client_secrets: ClientSecrets
) -> dict[str, Any]:
    settings = Settings().merged(data.session)
    expires_at = int(time.time()) + data.expires_after.seconds
    return {
        "value": client_secrets.create(extract_key(request.scope), data.session, expires_at),
        "expires_at": expires_at,
        "session": {"id": new_id("sess"), **settings.describe()},
    }
