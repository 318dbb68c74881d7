"""An OpenAI-compatible server on loopback, whose answers and faults a test scripts."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

HANG = object()


class Raw(NamedTuple):
    status: int
    body: str = '{"error": {"message": "no"}}'
    headers: tuple = ()


class LlmServer(ThreadingHTTPServer):
    """`chat(body)` gives a reply's text, and `embed(text)` a vector. `fault(body)` may give a `Raw` or HANG instead."""

    request_queue_size = 256

    def __init__(self, chat, embed=None, fault=lambda body: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.chat, self.embed, self.fault = chat, embed, fault
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies, self.keys = [], set()
        self.lock, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def prompts(self, model=None):
        chats = (body for body in self.bodies if "messages" in body and model in (None, body["model"]))
        return ["\n".join(message["content"] for message in body["messages"]) for body in chats]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):  # a client was killed, or gave up
            self._answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))

    def _answer(self, body):
        server = self.server
        with server.lock:
            server.bodies.append(body)
            server.keys.add(self.headers["authorization"])
            reply = server.fault(body)
        if reply is HANG:
            server.closing.wait()
            return
        if reply is None and "input" in body:
            data = [{"index": index, "embedding": server.embed(text)} for index, text in enumerate(body["input"])]
            reply = Raw(200, json.dumps({"data": data[::-1]}))
        elif reply is None:
            usage = {"prompt_tokens": 7, "completion_tokens": 2}
            reply = Raw(200, json.dumps({"choices": [{"message": {"content": server.chat(body)}}], "usage": usage}))
        self.send_response(reply.status)
        for name, value in (("content-type", "application/json"), *reply.headers):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body.encode())
