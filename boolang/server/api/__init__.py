"""The routes that OpenAI's clients call."""

import time
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from ...vm import VM
from ..catalogue import Catalogue
from ..events import Json, event_stream, named_event_stream
from ..refusals import blaming, json_response
from ..streams import Ticket
from .bodies import ChatBody, CompletionBody, Generation
from .output import Echo, Output
from .processor import Clerk, Commission
from .replies import ChatReply, CompletionReply, Reply
from .responses_body import ResponsesBody
from .responses_reply import ResponsesReply

Body = TypeVar("Body", bound=Generation)


def api_routes(catalogue: Catalogue, vm: VM, can_chat: bool) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    clerk = Clerk(catalogue, vm, can_chat)
    started = int(time.time())

    def card(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "boolang"}

    async def start(request: Request, fields: type[Body]) -> tuple[Body, Output]:
        body = await run_in_threadpool(fields.parse, request.state.body)
        commission = await run_in_threadpool(clerk.commission, body)
        request.state.visit.model = commission.model
        model = body.model or catalogue.model
        return body, await _start(request.state.ticket, commission, model, vm)

    async def answer(body: Generation, reply: Reply) -> Response:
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


async def _start(ticket: Ticket, commission: Commission, model: str, vm: VM) -> Output:
    jobs, receipt = await ticket.prepare(commission.orders)
    echoes = [Echo(text, ()) for text in commission.echoes]
    if echoes and (top := commission.top_logprobs) is not None:
        with blaming("echo"):
            readings = [vm._prepare_echo(job.prompt_ids, top) for job in jobs]
        ticket.submit(readings)
        async for _ in ticket.steps():
            pass
        echoes = [
            Echo.of(text, reading.pieces, order.ids, vm.tokenizer)
            for text, reading, order in zip(
                commission.echoes, readings, commission.orders, strict=True
            )
        ]
    ticket.submit(jobs)
    return Output(model, commission, receipt, echoes, ticket.steps(), vm.backend)
