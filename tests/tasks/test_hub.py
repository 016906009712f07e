"""The real hub client, against a server on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from nvfp4_rl.errors import UserError
from nvfp4_rl.tasks.problems import Problem, load_problems

COMMIT = "c0ffee" + "0" * 34
FILES = {"README.md": b"# Sums"} | {
    f"{subset}/{split}-00000.jsonl": json.dumps({"question": f"{subset} {split}", "answer": "#### 7"}).encode()
    for subset in ("main", "socratic")
    for split in ("train", "test")
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        name = path.removeprefix(f"/datasets/school/sums/resolve/{COMMIT}/")
        if self.server.is_down:
            self.reply(503)
        elif path == "/api/datasets/school/sums/revision/main":
            self.reply(200, json.dumps({"id": "school/sums", "sha": COMMIT}).encode())
        elif path == f"/api/datasets/school/sums/tree/{COMMIT}":
            tree = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in FILES.items()]
            self.reply(200, json.dumps(tree).encode())
        elif name in FILES:
            self.server.fetched.add(name)
            self.reply(200, FILES[name])
        elif "/gated/" in path:
            self.reply(403, error="GatedRepo")
        else:
            self.reply(404, error="RepoNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def digest(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.is_down, server.fetched = False, set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The client reads its environment once, on import.
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_chosen_subset_and_split_are_downloaded(hub):
    assert load_problems("school/sums", subset="socratic", split="test") == [Problem("socratic test", "7")]
    assert hub.fetched == {"README.md", "socratic/test-00000.jsonl"}


def test_the_main_subset_is_the_default_with_a_notice(caplog):
    assert load_problems("school/sums") == [Problem("main train", "7")]
    assert "has the subsets main, socratic. Using main" in caplog.text


@pytest.mark.parametrize("outage", ["server down", "offline mode"])
def test_the_cache_serves_what_it_has_and_never_another_split(hub, monkeypatch, outage):
    load_problems("school/sums")
    hub.is_down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline mode")
    assert load_problems("school/sums") == [Problem("main train", "7")]
    with pytest.raises(UserError, match="is not fully cached, and cannot be downloaded"):
        load_problems("school/sums", split="test")


@pytest.mark.parametrize(("name", "cause"), [("school/typo", "no such data set"), ("school/gated", "is gated")])
def test_a_refusal_names_the_cause(name, cause):
    with pytest.raises(UserError, match=cause):
        load_problems(name)
