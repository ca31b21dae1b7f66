"""A stand-in for the Hugging Face hub on loopback, which serves one folder as `tiny/llama`."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "a" * 40


@contextlib.contextmanager
def serving(folder, faults=()):
    """Yields the server's address, and the names of the files that have been downloaded.

    The first requests get the statuses in `faults`.
    """
    faults = list(faults)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    downloaded = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            name = path.rsplit("/", 1)[1]
            if faults and "/tiny/" in path:
                self.reply(faults.pop(0), headers={"Retry-After": "0"})
            elif "/tiny/gated" in path:
                self.reply(403, headers={"X-Error-Code": "GatedRepo"})
            elif "/tiny/llama" not in path:
                self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
            elif "/revision/" in path and name not in ("main", COMMIT):
                self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
            elif "/tree/" in path:
                tree = [
                    {"type": "file", "path": each, "size": len(data), "oid": etag(each)}
                    for each, data in files.items()
                ]
                self.reply(200, json.dumps(tree).encode())
            elif path.startswith("/api/"):
                info = {
                    "id": "tiny/llama",
                    "sha": COMMIT,
                    "siblings": [{"rfilename": each} for each in files],
                }
                self.reply(200, json.dumps(info).encode())
            else:
                downloaded.extend([name] * (self.command == "GET"))
                self.reply(200, files[name], {"ETag": etag(name), "X-Repo-Commit": COMMIT})

        do_HEAD = do_GET

        def reply(self, status, body=b"", headers=None):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    def etag(name):
        return hashlib.sha1(files[name]).hexdigest()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloaded
        finally:
            server.shutdown()
