"""Serves OpenAI's Responses API. The scheduler stores responses, so every gateway finds them."""

import logging
from contextlib import suppress
from functools import partial

from aiohttp import web
from pydantic_core import to_json

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Prompt
from shoal.services.config.served_model import ServedModel
from shoal.services.gateway.admission.request_scope import ApiCall
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.http_calls import EventStream, HttpCalls, json_response, named_event
from shoal.services.gateway.http_errors import error_body, status_of
from shoal.services.gateway.outputs.blocks import Json
from shoal.services.gateway.responses_api.bodies import ResponsesBody
from shoal.services.gateway.responses_api.replies import ResponseWriter
from shoal.services.gateway.scheduler_client import SchedulerClient
from shoal.services.infra.errors import NotFoundError, ShoalError, quoted

logger = logging.getLogger(__name__)


class ResponsesApi:
    """Creates, retrieves and deletes responses."""

    def __init__(
        self, served: ServedModel, calls: HttpCalls, frontend: Frontend, scheduler: SchedulerClient
    ) -> None:
        self._served = served
        self._calls = calls
        self._frontend = frontend
        self._scheduler = scheduler

    def add_to(self, app: web.Application) -> None:
        app.router.add_post("/v1/responses", self._create)
        app.router.add_get("/v1/responses/{id}", self._retrieve)
        app.router.add_delete("/v1/responses/{id}", self._delete)

    async def _create(self, http: web.Request) -> web.StreamResponse:
        events = EventStream(http)

        def as_event(error: ShoalError) -> bytes:
            details = error_body(http.path, status_of(error), error)["error"]
            fields = {"code": details["type"], "message": str(error), "param": None}
            return named_event(writer.event("error", **fields, error=details))

        async with (
            events.reporting(as_event),
            self._calls.with_body(http, ResponsesBody) as (body, call),
        ):
            earlier = b""
            if (previous := body.previous_response_id) is not None:
                earlier = (await self._load("previous_response_id", previous, call)).conversation
            size = http.content.total_bytes + len(earlier)
            request, conversation = await self._calls.offload(
                call, partial(body.request, earlier), size
            )
            writer = ResponseWriter(self._served.reply_name(body.model), body, call)
            with suppress(ConnectionError):  # the client left
                replies = self._frontend.stream(request, call)
                response = writer.response(await events.relay(replies, writer, bool(body.stream)))
                if response["store"]:
                    response["store"] = await self._store(response, conversation, writer, call)
                if not body.stream:
                    return json_response(response)
                last = writer.event(f"response.{response['status']}", response=response)
                await events.send(named_event(last))
        return events.response

    async def _retrieve(self, http: web.Request) -> web.Response:
        with self._calls.admitted(http) as call:
            stored = await self._load("id", http.match_info["id"], call)
        return web.Response(body=stored.response, content_type="application/json")

    async def _delete(self, http: web.Request) -> web.Response:
        with self._calls.admitted(http) as call:
            await self._load("id", http.match_info["id"], call, and_delete=True)
        return json_response({"id": http.match_info["id"], "object": "response", "deleted": True})

    async def _load(
        self, field: str, name: str, call: ApiCall, and_delete: bool = False
    ) -> pb.StoredResponse:
        key = pb.ResponseKey(tenant=call.tenant.name, id=name.encode(errors="replace").decode())
        stored = await self._scheduler.load_response(key, and_delete)
        if not stored.response:
            raise NotFoundError(
                f"{field}: the response {quoted(name)} is not found; it was not stored, or has "
                "expired, so send the whole conversation as input"
            )
        return stored

    async def _store(
        self, response: Json, conversation: bytes, writer: ResponseWriter, call: ApiCall
    ) -> bool:
        """Says whether the response was stored. An answer is worth sending even if it was not."""
        stored = pb.StoredResponse(
            key=pb.ResponseKey(tenant=call.tenant.name, id=writer.id),
            conversation=conversation + Prompt(messages=[writer.message()]).SerializeToString(),
            response=to_json(response, inf_nan_mode="null"),
        )
        try:
            await self._scheduler.store_response(stored)
        except ShoalError as error:
            logger.warning("a response was not stored: %s", error)
            return False
        return True
