"""Routes for what a session recorded of its calls. That may quote private memory, so they are for operators."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Response

from plait.evals import Recording
from plait.jsonable import jsonable
from plait.server.access import CallerAccess, PathId
from plait.server.backend import Api
from plait.server.bodies import MAX_NUMBER


async def _check_operator(caller: CallerAccess) -> None:
    caller.require_operator("read requests and recordings, which may hold agents' private notes")


router = APIRouter(
    prefix="/users/{user}/sessions/{session}", tags=["recordings"], dependencies=[Depends(_check_operator)]
)


@router.get("/requests/{seq}")
async def get_request(
    user: PathId, session: PathId, seq: Annotated[int, Path(ge=1, le=MAX_NUMBER)], api: Api
) -> dict[str, Any]:
    """The whole request of the model call whose start event has this `seq`."""
    request: dict[str, Any] = jsonable(await api.sessions.get_request(**api.ids(user, session), seq=seq))
    return request


@router.get("/recording", response_model=dict[str, Any])
async def get_recording(user: PathId, session: PathId, api: Api) -> Response:
    """The session as a file that `plait.evals.Recording.load` reads."""
    recording = await Recording.of(api.sessions, **api.ids(user, session))
    return Response(await asyncio.to_thread(recording.dumps), media_type="application/json")
