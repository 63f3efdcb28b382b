"""Serves the routes that list models and workers, and GET /health."""

from typing import Literal

from litestar import HttpMethod, Response, get, route
from litestar.openapi import ResponseSpec
from pydantic import BaseModel

from omnibus import Card, Client, OmnibusError
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.middleware.auth import OPEN, UNCOUNTED


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "omnibus"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class WorkerList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Card]
    defaults: dict[str, str]


@get("/v1/models", summary="List the models that have a worker")
async def list_models(catalog: Catalog) -> ModelList:
    by_name = {card.name: Model(id=card.name, created=card.started) for card in await catalog.discover()}
    return ModelList(data=list(by_name.values()))


@get("/v1/audio/models", summary="List the speech models, as Open WebUI asks for them")
async def list_speech_models(catalog: Catalog) -> dict[str, list[dict[str, str]]]:
    names = dict.fromkeys(card.name for card in await catalog.discover() if card.stage == "tts")
    return {"models": [{"id": name} for name in names]}


@get("/v1/workers", summary="List the live workers' cards, and the stack's default models", opt=UNCOUNTED)
async def list_workers(client: Client, catalog: Catalog) -> WorkerList:
    return WorkerList(data=await client.discover(0.25), defaults=catalog.routing.defaults)


@route(
    "/health",
    http_method=[HttpMethod.GET, HttpMethod.HEAD],
    opt=OPEN,
    summary="Whether the broker is reachable and the models have workers",
    responses={
        503: ResponseSpec(dict[str, str], description="Unhealthy, with a reason", generate_examples=False)
    },
)
async def health(catalog: Catalog, only: Literal["gateway"] | None = None) -> Response[dict[str, str]]:
    try:
        await (catalog.discover() if only else catalog.check_health())
    except OmnibusError as error:
        return Response({"status": "unhealthy", "reason": error.message}, status_code=503)
    return Response({"status": "healthy"})
