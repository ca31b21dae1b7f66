"""Cloud Storage's XML API on loopback, for the files of a folder."""

import contextlib
import http.server
import os
import threading
import urllib.parse
from unittest import mock
from xml.sax.saxutils import escape

_DATE = "2026-01-01T00:00:00.000Z", "Thu, 01 Jan 2026 00:00:00 GMT"


def _etag(path):
    return f'"{path.stat().st_mtime_ns}"'


@contextlib.contextmanager
def serving_buckets(root):
    """Each folder in `root` is a bucket. Yields the reads, as (name, start, stop)."""
    reads = []

    class Storage(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            url = urllib.parse.urlsplit(self.path)
            path = root / urllib.parse.unquote(url.path).strip("/")
            if "Authorization" in self.headers or not path.exists():
                self.reply(404)
            elif path.is_dir():
                self.list(path, dict(urllib.parse.parse_qsl(url.query)).get("prefix", ""))
            elif self.headers.get("If-Match", _etag(path)) != _etag(path):
                self.reply(412)
            else:
                self.read(path)

        def list(self, bucket, prefix):
            entries = "".join(
                f"<Contents><Key>{escape(name)}</Key><Size>{path.stat().st_size}</Size>"
                f"<LastModified>{_DATE[0]}</LastModified><ETag>{_etag(path)}</ETag></Contents>"
                for path in sorted(bucket.rglob("*"))
                if path.is_file() and (name := str(path.relative_to(bucket))).startswith(prefix)
            )
            self.reply(200, f"<ListBucketResult>{entries}</ListBucketResult>".encode())

        def read(self, path):
            data, headers = path.read_bytes(), {"ETag": _etag(path), "Last-Modified": _DATE[1]}
            first, last = 0, len(data) - 1
            if wanted := self.headers.get("Range"):
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            reads.append((path.name, first, last + 1))
            self.reply(206 if wanted else 200, data[first : last + 1], headers)

        def reply(self, status, body=b"", headers=()):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        variables = {
            "GOOGLE_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "GOOGLE_SKIP_SIGNATURE": "true",  # So that nothing asks for credentials.
            "GOOGLE_ALLOW_HTTP": "true",
        }
        try:
            with mock.patch.dict(os.environ, variables):
                yield reads
        finally:
            server.shutdown()
