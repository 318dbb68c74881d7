"""As much of a W&B server as a run needs to start. It listens on loopback, and answers each upload with a 503."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StalledWandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40, "WANDB_ENTITY": "team"}
        # As the client's proxy, the server also gets whatever is meant for any other host.
        self.environment |= {"WANDB_ERROR_REPORTING": "false", "HTTPS_PROXY": url, "WANDB_MODE": "online"}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        status, data = 503, {}
        if self.path.endswith("/graphql"):
            status, data = 200, _answer(json.loads(body))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())


def _answer(query):
    if query.get("operationName") == "UpsertBucket":
        project = {"name": "oneloop", "entity": {"name": "team"}}
        return {"upsertBucket": {"bucket": {"id": "1", "name": query["variables"].get("name"), "project": project}}}
    if query.get("operationName") == "CreateRunFiles":
        return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
    return {}
