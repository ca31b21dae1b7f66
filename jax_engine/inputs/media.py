"""From what a caller gives as an image to RGB pixels, within the operator's limits."""

import base64
import io
import time
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import numpy as np

from jax_engine.errors import InvalidInputError, first_line
from jax_engine.options import EngineOptions
from jax_engine.utils import checks

if TYPE_CHECKING:
    from PIL import Image

MOST_BYTES = 32 * 2**20
FETCH_SECONDS = 10
# Some of Pillow's other readers start a program.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"


def load_image(given: Any, options: EngineOptions) -> "Image.Image":
    """As transformers loads one: turned as its EXIF says, and with any transparency dropped."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    given = _read_url(given, options) if isinstance(given, str) else given
    if not isinstance(given, bytes | np.ndarray | Image.Image):
        checks.refuse("an image", "a PIL image, an array, a file's bytes or a URL", given)
    if isinstance(given, bytes) and len(given) > MOST_BYTES:
        raise InvalidInputError(f"the file has more than the limit of {MOST_BYTES} bytes")
    most = options.max_image_pixels
    try:
        if isinstance(given, bytes):
            given = Image.open(io.BytesIO(given), formats=_FORMATS)  # It reads only the header.
        image = Image.fromarray(given) if isinstance(given, np.ndarray) else given
        if 0 < image.width * image.height <= most:
            return ImageOps.exif_transpose(image).convert("RGB")
        size = f"{image.width} by {image.height}"
    except UnidentifiedImageError:
        raise InvalidInputError(f"the file is no image in any of {', '.join(_FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        size = "too many"
    except Exception as error:  # Each decoder has its own errors.
        raise InvalidInputError(f"the image is truncated or damaged: {first_line(error)}") from None
    raise InvalidInputError(f"the image has {size} pixels, and max_image_pixels allows 1 to {most}")


def _read_url(url: str, options: EngineOptions) -> bytes:
    scheme, _, rest = url.partition(":")
    try:
        match scheme.lower():
            case "data" if (parts := rest.partition(","))[0].endswith(";base64"):
                return base64.b64decode(parts[2])
            case "file":
                return _read_file(url, options.allowed_local_media_path)
            case "http" | "https":
                return _fetch(url, options.allowed_media_domains or [])
    except InvalidInputError:
        raise
    except (OSError, ValueError, RuntimeError, HTTPException) as error:
        raise InvalidInputError(f"cannot read {url[:100]!r}: {first_line(error)[:200]}") from None
    raise InvalidInputError(
        f"{url[:100]!r} is no URL of the kinds data: (in base64), file: or http:"
    )


def _read_file(url: str, folder: str | None) -> bytes:
    if folder is None:
        raise InvalidInputError("a file: URL needs allowed_local_media_path")
    path = Path(urllib.request.url2pathname(urlsplit(url).path)).resolve()
    if not (path.is_relative_to(Path(folder).expanduser().resolve()) and path.is_file()):
        raise InvalidInputError(f"{url[:100]!r} is no file within allowed_local_media_path")
    with path.open("rb") as file:
        return file.read(MOST_BYTES + 1)


def _fetch(url: str, hosts: list[str]) -> bytes:
    deadline, allowed = time.monotonic() + FETCH_SECONDS, {host.lower() for host in hosts}

    def check(url: str) -> None:
        parts = urlsplit(url)
        is_listed = parts.hostname in allowed or parts.netloc.lower() in allowed
        if not is_listed or parts.scheme not in ("http", "https") or "@" in parts.netloc:
            raise InvalidInputError(f"the host of {url[:100]!r} is not in allowed_media_domains")
        if time.monotonic() > deadline:
            raise TimeoutError(f"it took more than {FETCH_SECONDS} seconds")

    class Redirects(urllib.request.HTTPRedirectHandler):
        """Checks each new address."""

        def redirect_request(self, *arguments: Any) -> Any:
            arguments[1].close()  # Or its body would be read, whatever its size.
            check(arguments[-1])
            return super().redirect_request(*arguments)

    check(url)
    data = bytearray()
    with urllib.request.build_opener(Redirects).open(url, timeout=FETCH_SECONDS) as response:
        while len(data) <= MOST_BYTES and (piece := response.read1(2**16)):
            data += piece
            check(url)
    return bytes(data)
