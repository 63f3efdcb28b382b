"""Builds the Litestar app."""

from typing import Any

from litestar import Litestar, Request
from litestar.config.cors import CORSConfig
from litestar.di import Provide
from litestar.exceptions import NotFoundException

from omnibus import Client
from omnibus.protocol.json_values import parse_json
from omnibus_gateway.client_secrets import ClientSecrets
from omnibus_gateway.dispatch.calls import Workers
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.media import MediaFetcher
from omnibus_gateway.dispatch.routing import ModelRouting
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher
from omnibus_gateway.errors import error_response
from omnibus_gateway.log_fields import note_model
from omnibus_gateway.middleware.auth import ApiKeyMiddleware
from omnibus_gateway.middleware.body_budget import BodyBudgetMiddleware
from omnibus_gateway.openapi.serving import create_openapi_config
from omnibus_gateway.policy import Policy
from omnibus_gateway.realtime.session import realtime
from omnibus_gateway.responses.forms import read_body
from omnibus_gateway.responses.word_times import OMITTED_HEADER, WORDS_HEADER
from omnibus_gateway.routes.captioned_speech import create_captioned_speech
from omnibus_gateway.routes.chat import create_chat_completion
from omnibus_gateway.routes.client_secrets import create_client_secret
from omnibus_gateway.routes.images import create_images
from omnibus_gateway.routes.metrics import metrics
from omnibus_gateway.routes.models import get_model, health, list_models, list_speech_models, list_workers
from omnibus_gateway.routes.open_webui import open_webui
from omnibus_gateway.routes.playground import playground
from omnibus_gateway.routes.sounds import create_sound
from omnibus_gateway.routes.speech import create_speech
from omnibus_gateway.routes.speech_batch import create_speech_batch
from omnibus_gateway.routes.speech_socket import stream_speech
from omnibus_gateway.routes.stack import stack_routes
from omnibus_gateway.routes.transcriptions import create_transcription, create_translation
from omnibus_gateway.routes.voices import delete_voice, list_voices, upload_voice
from omnibus_gateway.routes.wrong_paths import explain_not_found, explain_wrong_sockets

_EXPOSED_HEADERS = [
    "X-Request-Id",
    "X-Sample-Rate",
    "X-Channels",
    "X-Finish-Reason",
    WORDS_HEADER,
    OMITTED_HEADER,
    "Retry-After",
    "Content-Disposition",
]


class _Request(Request[Any, Any, Any]):
    """Frees a body once it is parsed. Litestar would keep it until the connection's next request."""

    _unparsed: bytes | None = None

    async def body(self) -> bytes:
        if self._unparsed is None:
            self._unparsed = await read_body(self)
        return self._unparsed

    async def json(self) -> Any:
        body, self._unparsed = await self.body(), b""
        fields = await parse_json(body)
        if isinstance(fields, dict):
            note_model(fields.get("model"))
        return fields


def create_app(
    client: Client, routing: ModelRouting, policy: Policy, client_secrets: ClientSecrets
) -> Litestar:
    catalog = Catalog(client, routing)
    dispatcher = SpeechDispatcher(client, catalog, MediaFetcher(policy))
    workers = Workers(client, catalog)
    app = Litestar(
        route_handlers=[
            create_speech,
            create_speech_batch,
            create_captioned_speech,
            stream_speech,
            realtime,
            create_client_secret,
            create_transcription,
            create_translation,
            create_chat_completion,
            create_sound,
            create_images,
            list_voices,
            upload_voice,
            delete_voice,
            list_models,
            get_model,
            list_speech_models,
            list_workers,
            open_webui,
            stack_routes,
            health,
            metrics,
            playground,
        ],
        dependencies={
            "client": Provide(lambda: client, sync_to_thread=False),
            "dispatcher": Provide(lambda: dispatcher, sync_to_thread=False),
            "workers": Provide(lambda: workers, sync_to_thread=False),
            "client_secrets": Provide(lambda: client_secrets, sync_to_thread=False),
            "catalog": Provide(lambda: catalog, sync_to_thread=False),
        },
        request_class=_Request,
        exception_handlers={Exception: error_response, NotFoundException: explain_not_found},
        middleware=[*([ApiKeyMiddleware(policy)] if policy.keys else []), BodyBudgetMiddleware()],
        cors_config=CORSConfig(allow_origins=list(policy.origins), expose_headers=_EXPOSED_HEADERS)
        if policy.origins
        else None,
        openapi_config=create_openapi_config(),
        logging_config=None,
    )
    app.register(explain_wrong_sockets(app.routes))
    return app
