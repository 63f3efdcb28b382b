"""Serves the routes that list, load and unload the stack's models, and vLLM-Omni's sleep and wakeup."""

import asyncio
from typing import Annotated, Literal

from litestar import Router, get, post
from pydantic import BaseModel, Field, NonNegativeInt

from omnibus import Client
from omnibus.errors import invalid_field
from omnibus.protocol.cards import LISTING_SECONDS
from omnibus.protocol.requests.base import Request
from omnibus.protocol.requests.models import ModelRequest
from omnibus.protocol.worker_states import WorkerState, worker_states
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.errors import ERROR_RESPONSES
from omnibus_gateway.middleware.auth import UNCOUNTED


class WorkerStates(BaseModel):
    object: Literal["list"] = "list"
    data: list[WorkerState]


class WakeupBody(Request):
    stage_ids: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = Field(
        default=None, description="Models by their place in the stack, from 0. Absent: all."
    )


class SleepBody(WakeupBody):
    level: Literal[1, 2] = Field(default=2, description="Either gives back all the memory.")


class Ack(BaseModel):
    stage_id: int
    model: str
    status: Literal["SUCCESS"] = "SUCCESS"


class Acks(BaseModel):
    status: Literal["SUCCESS", "SKIPPED"] = "SUCCESS"
    acks: list[Ack] = []
    reason: str | None = None


@get("/stack/models", summary="List the stack's workers, with their states and memory", opt=UNCOUNTED)
async def list_states(client: Client) -> WorkerStates:
    return WorkerStates(data=worker_states(await client.discover(LISTING_SECONDS)))


@post("/stack/load", status_code=200, summary="Load a model of the stack", responses=ERROR_RESPONSES)
async def load_model(data: ModelRequest, client: Client, catalog: Catalog) -> WorkerStates:
    return WorkerStates(data=await client.models("load", await catalog.served_name(data.model)))


@post(
    "/stack/unload",
    status_code=200,
    summary="Unload a model until its next request",
    responses=ERROR_RESPONSES,
)
async def unload_model(data: ModelRequest, client: Client, catalog: Catalog) -> WorkerStates:
    return WorkerStates(data=await client.models("unload", await catalog.served_name(data.model)))


@post("/stack/reload", status_code=200, summary="Apply the edited stack file", responses=ERROR_RESPONSES)
async def reload_stack(client: Client) -> WorkerStates:
    return WorkerStates(data=await client.models("reload"))


@post("/omni/sleep", status_code=200, summary="Unload models, as vLLM-Omni asks", responses=ERROR_RESPONSES)
async def sleep(data: SleepBody, client: Client) -> Acks:
    acks = _choose(await client.models("list"), data.stage_ids)
    await asyncio.gather(*(client.models("unload", model) for model in {ack.model for ack in acks}))
    return Acks(acks=acks)


@post("/omni/wakeup", status_code=200, summary="Load models, as vLLM-Omni asks", responses=ERROR_RESPONSES)
async def wakeup(data: WakeupBody, client: Client) -> Acks:
    states = await client.models("list")
    acks = _choose(states, data.stage_ids)
    if not (asleep := {ack.model for ack in acks} & {each.model for each in states if each.state != "ready"}):
        return Acks(status="SKIPPED", reason="None of these models is asleep.")
    await asyncio.gather(*(client.models("load", model) for model in asleep))
    return Acks(acks=acks)


def _choose(states: list[WorkerState], stage_ids: list[int] | None) -> list[Ack]:
    """vLLM-Omni numbers the stages of its one model. So in a stack of one model, every id names that."""
    models = list(dict.fromkeys(each.model for each in states if each.managed))
    ids = range(len(models)) if stage_ids is None else dict.fromkeys(stage_ids)
    if len(models) != 1 and any(each >= len(models) for each in ids):
        places = ", ".join(f"{index} ({model})" for index, model in enumerate(models))
        raise invalid_field("stage_ids", f"The stack's models are: {places or 'none'}.")
    return [Ack(stage_id=each, model=models[each % len(models)]) for each in ids]


stack_routes = Router(
    "/v1", route_handlers=[list_states, load_model, unload_model, reload_stack, sleep, wakeup]
)
