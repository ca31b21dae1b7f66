"""Images as users have them, and the limits on where they come from. Servers are on loopback."""

import base64
import http.server
import io
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image

from jax_engine import EngineOptions
from jax_engine.inputs import media
from tests.support.helpers import refused
from tests.support.vision import file_of, picture

PICTURE, PNG = picture(30, 20), file_of(picture(30, 20))


def load(given, **options):
    return np.array(media.load_image(given, EngineOptions(**options)))


def turned():
    (exif := Image.Exif())[274] = 6
    return file_of(PICTURE, "JPEG", exif=exif)


FILES = {
    "turned": turned,
    "transparent": lambda: file_of(Image.merge("RGBA", [*PICTURE.split(), PICTURE.convert("L")])),
    "palette": lambda: file_of(PICTURE.convert("P"), transparency=3),
    "grey": lambda: file_of(PICTURE.convert("L"), "JPEG"),
    "cmyk": lambda: file_of(PICTURE.convert("CMYK"), "JPEG"),
    "16 bits": lambda: file_of(Image.fromarray(np.arange(600, dtype="uint16").reshape(20, 30))),
    "webp": lambda: file_of(PICTURE, "WEBP"),
    "gif": lambda: file_of(PICTURE, "GIF"),
    "one pixel": lambda: file_of(picture(1, 1)),
    "wide": lambda: file_of(picture(9000, 1)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_loads_as_in_transformers(name):
    from transformers.image_utils import load_image

    url = "data:image/png;base64," + base64.b64encode(data := FILES[name]()).decode()
    expected = np.array(load_image(url))
    assert expected.shape == {"turned": (30, 20, 3)}.get(name, expected.shape)
    for given in (url, data, Image.open(io.BytesIO(data))):
        np.testing.assert_array_equal(load(given), expected)


def claiming(side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (PNG[:-300], "truncated or damaged"),
        (b"<html>", "no image in any of"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "no image in any of"),
        (claiming(10_000), "10000 by 10000 pixels, and max_image_pixels"),
        (claiming(2**20), "too many pixels"),
        (bytes(media.MOST_BYTES + 1), "more than the limit"),
        ("data:image/png;base64,a", "cannot read"),
        ("picture.png", "is no URL"),
        (np.zeros((3, 3, 3)), "damaged"),
        (5, "must be a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_name(given, cause):
    with refused(cause):
        load(given)


def test_files_are_read_only_within_their_folder(tmp_path):
    (inside := tmp_path / "my pictures").mkdir()
    for folder in (inside, tmp_path):
        (folder / "a.png").write_bytes(PNG)
    (inside / "link.png").symlink_to(tmp_path / "a.png")
    np.testing.assert_array_equal(
        load((inside / "a.png").as_uri(), allowed_local_media_path=inside), PICTURE
    )
    for name in ("../a.png", "%2e%2e/a.png", "link.png", "absent.png", ""):
        with refused("no file within allowed_local_media_path"):
            load(f"{inside.as_uri()}/{name}", allowed_local_media_path=inside)
    with refused("needs allowed_local_media_path"):
        load((inside / "a.png").as_uri())


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, _, target = self.path.partition("/to/")
        self.send_response(302 if target else 404 if self.path == "/absent" else 200)
        self.send_header("Location", target)
        self.end_headers()
        try:
            self.wfile.write(PNG)
            while self.path in ("/endless", "/slow") and not self.server.is_done.wait(0.01):
                self.wfile.write(bytes(2**22 if self.path == "/endless" else 1))
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts(monkeypatch):
    """Two servers, of which the first is listed."""
    monkeypatch.setenv("no_proxy", "*")
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in servers:
        server.paths, server.is_done = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for server in servers:
        server.is_done.set()
        server.shutdown()
        server.server_close()


def test_only_listed_hosts_are_asked_and_within_limits(hosts, monkeypatch):
    def fetch(url):
        return load(f"http://{url}", allowed_media_domains=[listed.host])

    listed, other = hosts
    np.testing.assert_array_equal(fetch(f"{listed.host}/to/http://{listed.host}/a"), PICTURE)
    for url in (
        other.host,
        f"{listed.host}/to/http://{other.host}/",
        f"{listed.host}@{other.host}",
    ):
        with refused("not in allowed_media_domains"):
            fetch(url)
    with refused("not in allowed_media_domains"):
        load(f"http://{other.host}")
    assert other.paths == []
    with refused("404"):
        fetch(f"{listed.host}/absent")
    with refused("more than the limit"):
        fetch(f"{listed.host}/endless")
    monkeypatch.setattr(media, "FETCH_SECONDS", 0.2)
    with refused("more than 0.2 seconds|timed out"):
        fetch(f"{listed.host}/slow")
