"""A mock of the Hugging Face hub on the loopback interface, with one repository."""

import json
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from time import sleep
from typing import NamedTuple

REPO_ID = "poets/tiny"
COMMIT = "0123456789" * 4


class Response(NamedTuple):
    status: int | None  # None closes the connection
    error_code: str = ""
    body: bytes = b""
    delay_seconds: float = 0


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, path))
        is_api_call = path.startswith("/api/") and REPO_ID not in path  # the client's own
        has_failure = self.server.failures and not is_api_call
        response = self.server.failures.pop(0) if has_failure else self.create_response(path)
        sleep(response.delay_seconds)
        if response.status is None:
            return
        self.send_response(response.status)
        self.send_header("Content-Length", str(len(response.body)))
        self.send_header("ETag", sha1(response.body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", response.error_code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    def create_response(self, path):
        files, filename = self.server.files, path.rpartition("/")[2]
        if REPO_ID not in path:
            return Response(404, "RepoNotFound")
        if "/tree/" in path and not self.server.has_file_list:
            return Response(403)
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(body), "oid": sha1(body).hexdigest()}
                for name, body in files.items()
            ]
            return Response(200, body=json.dumps(entries).encode())
        if path.startswith("/api/"):
            return Response(200, body=json.dumps({"id": REPO_ID, "sha": COMMIT}).encode())
        if filename not in files:
            return self.server.absent_file_response
        return Response(200, body=files[filename])

    def log_message(self, *_):
        pass


@contextmanager
def run_mock_hub():
    """Yield a server with `url`, `files`, a log of `requests`, and a queue of `failures`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.requests, server.failures = {}, [], []
        server.absent_file_response, server.has_file_list = Response(404, "EntryNotFound"), True
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
