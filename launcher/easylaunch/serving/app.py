"""The server's HTTP routes, and the checks of each request's API key and body."""

import asyncio
import hmac
import time
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from easylaunch.generation.generator import Generator
from easylaunch.serving.answers import ChatAnswer, EchoAnswer, TextAnswer
from easylaunch.serving.exchange import Exchange, requests_for
from easylaunch.serving.metrics import Metrics
from easylaunch.serving.protocol import Chat, Completion, Refusal, parse
from easylaunch.serving.worker import Worker

_BODY_SECONDS = 60


def _check_key(request: Request, key: str | None) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if key and not (scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode("latin-1"), key.encode())):
        raise Refusal(401, "The API key is wrong or missing. Send it as a bearer token.", code="invalid_api_key")


async def _read_body(request: Request, max_bytes: int) -> bytes:
    too_large = Refusal(413, f"The body is over the limit of {max_bytes:,} bytes. Send less.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > max_bytes:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The body did not arrive within {_BODY_SECONDS} seconds. Send it again.") from None
    return bytes(body)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{request.method} {request.url.path[:200]}: {error.detail}.")
    refusal = error if isinstance(error, Refusal) else Refusal(500, "The server failed. See its log.")
    return JSONResponse(refusal.body, refusal.status, {"retry-after": "1"} if refusal.status == 429 else {})


def _counted(app: ASGIApp, metrics: Metrics) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                metrics.responses.labels(message["status"]).inc()
            await send(message)

        await app(scope, receive, counting)

    return call


def create_app(
    generators: Mapping[str, Generator], worker: Worker, metrics: Metrics, key: str | None, max_body: int
) -> ASGIApp:
    async def authorized(request: Request) -> None:
        _check_key(request, key)

    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((Refusal, HTTPException, Exception), _refuse))
    guarded = APIRouter(dependencies=[Depends(authorized)])
    started = int(time.time())

    def generator_for(name: str) -> Generator:
        if name not in generators:
            fault = f"The model {name[:200]!r} is not served here. Use one of: {', '.join(generators)}."
            raise Refusal(404, fault, "model", "model_not_found")
        return generators[name]

    def check_alive() -> None:
        if not worker.is_alive:
            raise Refusal(500, "Generation has stopped. Restart the server.")

    def check_room(name: str, count: int) -> None:
        check_alive()
        if count > worker.capacity:
            raise Refusal(400, f"{count:,} choices are more than the limit of {worker.capacity}. Ask for fewer.", "n")
        if not worker.has_room(name, count):
            raise Refusal(429, "The queue is full. Try again in a moment.", code="queue_full")

    async def generate(body: Chat | Completion, answer_type: type[TextAnswer]) -> Response:
        generator = generator_for(body.model)
        count = len(body.prompts()) * (body.n or 1)
        check_room(body.model, count)
        requests = await asyncio.to_thread(requests_for, body, generator)
        check_room(body.model, count)
        return Exchange(worker, body.model, answer_type(body, requests, generator.detokenizer), bool(body.stream))

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(parse(Chat, await _read_body(request, max_body)), ChatAnswer)

    @guarded.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = parse(Completion, await _read_body(request, max_body))
        return await generate(body, EchoAnswer if body.echo else TextAnswer)

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in generators]}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        about = {"id": name, "object": "model", "created": started, "owned_by": "easylaunch"}
        return about | {"max_model_len": generator_for(name).context}

    @guarded.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    @app.head("/health")
    async def health() -> dict[str, str]:
        check_alive()
        return {"status": "ok"}

    app.include_router(guarded)
    return _counted(app, metrics)
