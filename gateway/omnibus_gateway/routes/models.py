"""Serves the routes that list models and workers, and GET /health."""

from typing import Literal, Self

from litestar import HttpMethod, Response, get, route
from litestar.openapi import ResponseSpec
from pydantic import BaseModel

from omnibus import Card, Client, OmnibusError
from omnibus.errors import format_list, quote_text
from omnibus.protocol.cards import LISTING_SECONDS
from omnibus.protocol.subjects import model_token
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.errors import ERROR_RESPONSES
from omnibus_gateway.log_fields import note_model
from omnibus_gateway.middleware.auth import OPEN, UNCOUNTED


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "omnibus"


class NamedModel(Model):
    root: str  # This is the served name that `id` stands for.


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]

    @classmethod
    def from_cards(cls, cards: list[Card]) -> Self:
        return cls(
            data=list({card.name: Model(id=card.name, created=card.started) for card in cards}.values())
        )


class WorkerList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Card]
    defaults: dict[str, str]


@get("/v1/models", summary="List the models that have a worker")
async def list_models(catalog: Catalog) -> ModelList:
    return ModelList.from_cards(await catalog.discover())


@get(
    "/v1/models/{model:path}",
    summary="Describe a model, by any name that it answers to",
    responses=ERROR_RESPONSES,
)
async def get_model(model: str, catalog: Catalog) -> NamedModel:
    name = model.removeprefix("/")
    note_model(name)
    listed = {model_token(each.id): each for each in ModelList.from_cards(await catalog.discover()).data}
    # The router drops the first slash of a name that is a folder's absolute path.
    if model_token(name) not in listed and any(each.id == model for each in listed.values()):
        name = model
    served = await catalog.served_name(name)
    if found := listed.get(model_token(served)):
        return NamedModel(id=name, created=found.created, root=found.id)
    if served != name or await catalog.knows_name(name):
        message = f"No worker is serving the model {quote_text(served)} now.{catalog.why_down([served])}"
        raise OmnibusError("no_worker", message, "model")
    advice = (
        f"Choose from: {format_list(each.id for each in listed.values())}."
        if listed
        else "None has a worker."
    )
    raise OmnibusError("model_not_found", f"model: There is no model {quote_text(name)}. {advice}", "model")


@get("/v1/audio/models", summary="List the speech models, as Open WebUI asks for them")
async def list_speech_models(catalog: Catalog) -> dict[str, list[dict[str, str]]]:
    names = dict.fromkeys(card.name for card in await catalog.discover() if card.stage == "tts")
    return {"models": [{"id": name} for name in names]}


@get("/v1/workers", summary="List the live workers' cards, and the stack's default models", opt=UNCOUNTED)
async def list_workers(client: Client, catalog: Catalog) -> WorkerList:
    return WorkerList(data=await client.discover(LISTING_SECONDS), defaults=catalog.routing.defaults)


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
