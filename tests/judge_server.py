"""An OpenAI-compatible judge on the loopback interface."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def judging():
    """Yield its address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Judge) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class _Judge(BaseHTTPRequestHandler):
    """Its grade is the number in the rubric, or 10. It cannot grade poem 3."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, request["model"]) == ("/v1/chat/completions", "critic")
        lines = int(re.search(r"It has (\d+) lines", request["messages"][0]["content"])[1])
        verdict = "No idea." if lines == 3 else f"Not bad.\nGrade: {min(lines, 10)}"
        body = json.dumps({"choices": [{"index": 0, "message": {"role": "assistant", "content": verdict}}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
