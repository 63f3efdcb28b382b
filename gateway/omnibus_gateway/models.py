"""The lists of models, and GET /health."""

from typing import Literal

from litestar import HttpMethod, Response, get, route
from litestar.openapi import ResponseSpec
from pydantic import BaseModel

from omnibus import OmnibusError
from omnibus_gateway.catalog import Catalog


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "omnibus"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@get("/v1/models", summary="List the models that have a worker")
async def list_models(catalog: Catalog) -> ModelList:
    by_name = {card.name: Model(id=card.name, created=card.started) for card in await catalog.live()}
    return ModelList(data=list(by_name.values()))


@get("/v1/audio/models", summary="List the speech models, as Open WebUI asks for them")
async def list_speech_models(catalog: Catalog) -> dict[str, list[dict[str, str]]]:
    names = dict.fromkeys(card.name for card in await catalog.live() if card.stage == "tts")
    return {"models": [{"id": name} for name in names]}


@route(
    "/health",
    http_method=[HttpMethod.GET, HttpMethod.HEAD],
    summary="Whether the broker is reachable and the models have workers",
    responses={
        503: ResponseSpec(dict[str, str], description="Unhealthy, with a reason", generate_examples=False)
    },
)
async def health(catalog: Catalog) -> Response[dict[str, str]]:
    try:
        await catalog.check_health()
    except OmnibusError as error:
        return Response({"status": "unhealthy", "reason": error.message}, status_code=503)
    return Response({"status": "healthy"})
