"""The endpoint's HTTP server. It checks each request's key and body, and hands it to the main thread for a reply.

The server has a thread and an event loop of its own, so an agent that blocks its own loop is still served. It listens
only on loopback, and only while episodes run.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import queue
import resource
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from aiohttp import web

from oneloop.records import ExampleState
from oneloop.turns.endpoint import openai_format
from oneloop.turns.endpoint.openai_format import ApiError, ChatRequest, Reply

HOST = "127.0.0.1"
MAX_BODY_BYTES = 4 << 20
MAX_UNANSWERED = 100  # An episode may make `rollout.turns` and so many more requests that get no reply of the model.
KEEP_ALIVE_SECONDS = 86_400.0  # A connection that the server closes may be one that a client is just reusing.
SHUTDOWN_SECONDS = 0.1

# The server would log a traceback for each request that is not HTTP. The client gets the status 400 all the same.
_QUIET_LOGGER = logging.getLogger(__name__)
_QUIET_LOGGER.disabled = True


@dataclass(eq=False)
class Session:
    """One run of an agent, as the server knows it. Only the server's thread changes its counts."""

    episode: ExampleState
    on_waiting: Callable[[bool], None]  # It is told whenever the agent begins or ceases to wait for the model.
    on_flood: Callable[[], None]
    key: str = field(default_factory=lambda: f"sk-{secrets.token_hex(24)}")
    open_requests: int = 0
    waiting_requests: int = 0  # those of the open requests that the main thread has been given
    unanswered: int = 0  # the requests that got no reply of the model
    refused: int = 0  # those of them that got an error
    last_refusal: str = ""


@dataclass(eq=False)
class ModelCall:
    """A request for the model's reply, or for several. The future is cancelled if the client stops waiting."""

    session: Session
    request: ChatRequest
    future: concurrent.futures.Future[list[Reply]] = field(default_factory=concurrent.futures.Future)

    def deliver(self, result: list[Reply] | ApiError) -> bool:
        """Send the client its replies or an error, and return whether it was still waiting."""
        try:
            if isinstance(result, ApiError):
                self.future.set_exception(result)
            else:
                self.future.set_result(result)
        except concurrent.futures.InvalidStateError:
            return False
        return True


class Server:
    """Serves Chat Completions on a free port, from when it is made until `close`."""

    def __init__(self, model: str, max_model_len: int, max_turns: int) -> None:
        self.model = model
        self.max_model_len = max_model_len
        self.max_turns = max_turns
        self.sessions: dict[str, Session] = {}  # by key. The main thread adds and removes them.
        self.calls = queue.SimpleQueue[ModelCall]()  # A call is put in again if its client stops waiting.
        _allow_many_connections()
        _bypass_proxies()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="endpoint", daemon=True)
        self._thread.start()
        self._runner = asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        self.open_port()

    def open_port(self) -> None:
        """Listen on a free port, beside any others, and make it the one in `base_url`."""
        listener = socket.create_server((HOST, 0))
        self.base_url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        site = web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN)
        asyncio.run_coroutine_threadsafe(site.start(), self._loop).result()

    def close(self) -> None:
        """Close the ports and all connections, and end the server's thread."""
        self.sessions.clear()
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self) -> web.AppRunner:
        """Set up the web application, which has one handler for all requests."""
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,  # A handler is cancelled when its client disconnects.
            shutdown_timeout=SHUTDOWN_SECONDS,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            access_log=None,
            logger=_QUIET_LOGGER,
        )
        await runner.setup()
        return runner

    async def _handle(self, http: web.Request) -> web.Response:
        """Answer any request. Without a live key, its body is not read."""
        _, _, key = http.headers.get("Authorization", "").partition(" ")
        session = self.sessions.get(key.strip())
        if not session:
            return _error_response(dead_key_error())
        try:
            if (http.method, http.path) == ("POST", "/v1/chat/completions"):
                return await self._complete(session, http)
            response = self._describe_models(http)
        except ApiError as error:
            if session.key in self.sessions:  # Otherwise the episode has ended while the request was waiting.
                session.refused += 1
                session.last_refusal = str(error)
            response = _error_response(error)
        except asyncio.CancelledError:
            self._count_unanswered(session)
            raise
        self._count_unanswered(session)
        return response

    def _describe_models(self, http: web.Request) -> web.Response:
        """Answer a request for the list of models, or for one of them. Any other request raises `ApiError`."""
        model = openai_format.model_body(self.model, self.max_model_len)
        if http.method == "GET" and http.path == "/v1/models":
            return web.json_response({"object": "list", "data": [model]})
        if http.method == "GET" and http.path.startswith("/v1/models/"):
            return web.json_response(model)
        message = (
            f"The endpoint serves POST /v1/chat/completions and GET /v1/models, and not {http.method} "
            f"{http.path:.80}. Have the client use the Chat Completions API."
        )
        raise ApiError(message, status=404, code="unknown_url")

    async def _complete(self, session: Session, http: web.Request) -> web.Response:
        """Read a request for a chat completion, wait for the model's replies, and return them."""
        if session.open_requests >= self.max_turns:  # This bounds the memory that the bodies of a flood take.
            message = f"This episode already has as many requests open as rollout.turns allows, {self.max_turns}."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        session.open_requests += 1
        try:
            request = openai_format.read_request(await _read_body(http))
            with _waiting_for_the_model(session):
                replies = await self._replies_to(session, request)
        finally:
            session.open_requests -= 1
        if request.stream:
            events = openai_format.event_stream(replies, self.model, request)
            return web.Response(text=events, content_type="text/event-stream")
        return web.json_response(openai_format.completion_body(replies, self.model))

    async def _replies_to(self, session: Session, request: ChatRequest) -> list[Reply]:
        """Have the main thread answer the request, and tell it if the client stops waiting."""
        call = ModelCall(session, request)
        self.calls.put(call)
        try:
            return await asyncio.wrap_future(call.future)
        finally:
            if call.future.cancel():
                self.calls.put(call)

    def _count_unanswered(self, session: Session) -> None:
        """Count a request that got no reply of the model. If there have been too many, end the episode."""
        session.unanswered += 1
        if session.unanswered == MAX_UNANSWERED + self.max_turns + 1:
            session.on_flood()
            self.sessions.pop(session.key, None)


def dead_key_error() -> ApiError:
    """Return the error for a request whose key is wrong, or is that of an episode that has ended."""
    return ApiError("The API key is not that of a running episode.", status=401, code="invalid_api_key")


@contextlib.contextmanager
def _waiting_for_the_model(session: Session) -> Iterator[None]:
    """Count one more waiting request within this context, and report when the first begins and the last ends."""
    session.waiting_requests += 1
    if session.waiting_requests == 1:
        session.on_waiting(True)
    try:
        yield
    finally:
        session.waiting_requests -= 1
        if not session.waiting_requests:
            session.on_waiting(False)


async def _read_body(http: web.Request) -> bytes:
    """Return the request's body. Raises `ApiError` as soon as it is too large, or if it cannot be decompressed."""
    try:
        return await http.read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"The body has over {MAX_BODY_BYTES:,} bytes.", status=413, code="request_too_large") from None
    except web.RequestPayloadError:
        raise ApiError("The body does not fit its headers.") from None


def _error_response(error: ApiError) -> web.Response:
    """Return the HTTP response for a refusal."""
    return web.json_response(error.body, status=error.status)


def _allow_many_connections() -> None:
    """Raise the limit on open files as far as allowed. It is often 1,024, and each connection takes two here."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports no hard limit, and refuses that value.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _bypass_proxies() -> None:
    """Add the server's address to `no_proxy`. A client would otherwise send its requests to a cluster's HTTP proxy."""
    for name, other_name in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
        listed = os.environ.get(name) or os.environ.get(other_name) or HOST
        is_bypassed = listed == "*" or HOST in listed.replace(" ", "").split(",")
        os.environ[name] = listed if is_bypassed else f"{listed},{HOST}"
