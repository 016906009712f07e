"""A hub for the real client, on the loopback interface."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_API = re.compile(r"/api/(models|datasets)/(?P<name>[\w-]+/[\w-]+)/(?P<what>revision|tree)/(?P<revision>\w+)")
_FILE = re.compile(r"(/datasets)?/(?P<name>[\w-]+/[\w-]+)/resolve/(?P<revision>\w+)/(?P<file>.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.is_down, self.requests, self.fetched = False, [], set()
        self.repositories = {}

    def push(self, name, files):
        """Return the new commit of the main branch."""
        commit = _digest(repr(files).encode())
        self.repositories.setdefault(name, {}).update({"main": (commit, files), commit: (commit, files)})
        return commit


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = urlsplit(self.path).path
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        if self.server.is_down:
            return self.reply(503)
        if "/gated/" in path:
            return self.reply(403, error="GatedRepo")
        if not asked or asked["name"] not in self.server.repositories:
            return self.reply(404, error="RepoNotFound")
        if asked["revision"] not in (revisions := self.server.repositories[asked["name"]]):
            return self.reply(404, error="RevisionNotFound")
        commit, files = revisions[asked["revision"]]
        if asked.re is _FILE:
            self.server.fetched.add(asked["file"])
            return self.reply(200, files[asked["file"]], commit)
        if asked["what"] == "revision":
            return self.reply(200, json.dumps({"id": asked["name"], "sha": commit}).encode())
        tree = [{"type": "file", "path": name, "size": len(body), "oid": _digest(body)} for name, body in files.items()]
        return self.reply(200, json.dumps(tree).encode())

    do_HEAD = do_GET

    def reply(self, status, body=b"", commit="", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": _digest(body), "X-Repo-Commit": commit, "X-Error-Code": error}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(body):
    return hashlib.sha1(body).hexdigest()
