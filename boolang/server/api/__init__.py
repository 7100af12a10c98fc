"""The routes that OpenAI's clients call."""

import time
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from ...vm import VM
from ..catalogue import Catalogue
from ..events import event_stream, named_event_stream
from ..fields import Json
from ..refusals import json_response
from .bodies import ChatBody, CompletionBody, GenerationBody
from .output import Output
from .processor import Processor
from .replies import ChatReply, ChoicesReply, CompletionReply
from .responses_body import ResponsesBody
from .responses_reply import ResponsesReply

Body = TypeVar("Body", bound=GenerationBody)


def api_routes(catalogue: Catalogue, vm: VM, can_chat: bool) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    processor = Processor(catalogue, vm, can_chat)
    started = int(time.time())

    def card(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "boolang"}

    async def start(request: Request, fields: type[Body]) -> tuple[Body, Output]:
        body = await run_in_threadpool(fields.parse, request.state.body)
        return body, await processor.start(body, request.state.stream)

    async def answer(body: GenerationBody, reply: ChoicesReply) -> Response:
        if body.stream:
            return event_stream(reply.chunks(body.stream_options.include_usage))
        return await run_in_threadpool(json_response, await reply.whole())

    @routes.post("/completions")
    async def completions(request: Request) -> Response:
        body, output = await start(request, CompletionBody)
        return await answer(body, CompletionReply(output))

    @routes.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body, output = await start(request, ChatBody)
        return await answer(body, ChatReply(output))

    @routes.post("/responses")
    async def responses(request: Request) -> Response:
        body, output = await start(request, ResponsesBody)
        reply = ResponsesReply(output, body)
        if body.stream:
            return named_event_stream(reply.events())
        return json_response(await reply.whole())

    @routes.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in catalogue.names]})

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Response:
        catalogue.find(name)
        return json_response(card(name))

    return routes
