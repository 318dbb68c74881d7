"""A model hub on loopback, which serves one folder and can fail for some of its files."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class HubServer(ThreadingHTTPServer):
    """`statuses` are by file name. `asked` lists the files whose metadata was requested."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.statuses, self.asked, self.url = folder, {}, [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path.rpartition("/")[2])
        self._answer()

    def do_GET(self):
        self.wfile.write(self._answer())

    def _answer(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        status = self.server.statuses.get(file.name, 200 if "/resolve/" in self.path and file.is_file() else 404)
        content = file.read_bytes() if status == 200 else b""
        headers = {"X-Repo-Commit": 40 * "a", "ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}
        self.send_response(status)
        for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass
