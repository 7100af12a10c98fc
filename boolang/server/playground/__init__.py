"""The playground's files, and the routes that its script calls. They are not a public API."""

import re
from collections.abc import Iterator
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from ...compiler import compile_source
from ...explanation.markup import STYLESHEET
from ..catalogue import Catalogue, kinds_in
from ..events import event_stream
from ..fields import Json
from ..refusals import Refusal, json_response
from .draft import Draft
from .report import form, report
from .run import events, lanes

_FOLDER = Path(__file__).parent.parent
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_TITLE = re.compile(r"^\\# ([^:\n]+):", re.MULTILINE)  # an example's comment starts with it


def playground_routes(catalogue: Catalogue, can_chat: bool) -> APIRouter:
    routes = APIRouter()
    files = {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in [*(_FOLDER / "static").iterdir(), STYLESHEET]
        if path.suffix in _MEDIA_TYPES
    }
    about = {
        "model": catalogue.model,
        "names": list(catalogue.aliases),
        "can_chat": can_chat,
        "most_tokens": catalogue.limits.max_output_tokens,
        "blank_form": form(Draft(source=""), catalogue),
        "examples": list(_examples(catalogue, can_chat)),
    }

    @routes.get("/static/{name}")
    async def static(name: str) -> Response:
        if name not in files:
            raise Refusal("there is no such file", status=404)
        content, media_type = files[name]
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return await static("index.html")

    @routes.get("/playground/setup")
    async def setup() -> Response:
        return json_response(about)

    @routes.post("/playground/check")
    def check(request: Request) -> Response:
        return json_response(report(Draft.parse(request.state.body), catalogue))

    @routes.post("/playground/file")
    def file(request: Request) -> Response:
        return json_response({"text": Draft.parse(request.state.body).as_file(catalogue)})

    @routes.post("/playground/run")
    async def run(request: Request) -> Response:
        draft = await run_in_threadpool(Draft.parse, request.state.body)
        wanted = await run_in_threadpool(lanes, draft, catalogue)
        request.state.stats.model = catalogue.model
        jobs = await request.state.stream.prepare([lane.request for lane in wanted])
        return event_stream(events(wanted, jobs, request.state.stream.start(jobs)))

    return routes


def _examples(catalogue: Catalogue, can_chat: bool) -> Iterator[Json]:
    """Those that this server can run."""
    for path in sorted(_FOLDER.glob("examples/*.bool")):
        source = path.read_text("utf-8").rstrip("\n")
        program, is_chat = compile_source(source).program, "\\@" in source
        if (can_chat or not is_chat) and kinds_in(program).items() <= catalogue.aliases.items():
            yield {"title": _TITLE.findall(source)[0], "source": source, "is_chat": is_chat}
