"""A model's repository on the Hugging Face hub."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors
from huggingface_hub import model_info, snapshot_download
from tqdm.auto import tqdm

from jax_engine.console import logger
from jax_engine.errors import ModelError, first_line, is_disk_full

P = ParamSpec("P")
T = TypeVar("T")

_PAUSES = (1, 2, 4, 8, 16)  # Seconds between retries.
_LONGEST_PAUSE = 60
_QUIET_SECONDS = 0.5


@dataclass(frozen=True)
class Repository:
    """Lists and downloads a repository's files, and names the cause when it cannot."""

    name: str
    token: str | bool | None = field(repr=False)
    cache_dir: str | None
    show_progress: bool

    def names(self, revision: str) -> list[str] | None:
        """None if the hub cannot be reached."""
        try:
            # Offline, list_repo_files would retry for over 20 seconds.
            info = _retrying(model_info, self.name, revision=revision, token=self.token)
        except Exception:  # The hub's client lets its HTTP library's errors through.
            return None
        return [each.rfilename for each in info.siblings or ()]

    def download(self, patterns: list[str], revision: str | None) -> Path:
        try:
            folder = _retrying(
                snapshot_download,
                self.name,
                revision=revision,
                allow_patterns=patterns,
                token=self.token,
                cache_dir=self.cache_dir,
                tqdm_class=_download_bar(self.show_progress),
            )
        except hub_errors.GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated: accept its terms on the hub, and pass hf_token"
            ) from error
        except hub_errors.RevisionNotFoundError as error:
            raise ModelError(f"{self.name} has no revision {revision!r}") from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise ModelError(
                f"{self.name!r} is neither a folder nor a model on the Hugging Face hub "
                "(a private one needs hf_token)"
            ) from error
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            if is_disk_full(error):
                raise ModelError(
                    f"the disk is full at {self.cache_dir or hub_constants.HF_HUB_CACHE}, where "
                    f"{self.name} is downloaded: free some space, or set download_dir"
                ) from error
            raise ModelError(
                f"{self.name!r} is not a folder, and could not be fetched from the Hugging Face "
                f"hub: {first_line(error.__cause__ or error)}"
            ) from error
        return Path(folder)


def _retrying(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Waits out a busy hub. Its client retries a download, but not the requests before it."""
    for pause in _PAUSES:
        try:
            return call(*args, **kwargs)
        except Exception as error:
            if (reply := _transient_reply(error)) is None:
                raise
            asked = reply.headers.get("Retry-After", "")
            seconds = min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause
            logger.warning(
                "jax-engine: the hub answered %d; trying again in %d s", reply.status_code, seconds
            )
        time.sleep(seconds)
    return call(*args, **kwargs)


def _transient_reply(error: BaseException | None) -> Any:
    """The hub's reply, if it is one that may change. A lost connection means being offline."""
    while error is not None and not isinstance(error, hub_errors.HfHubHTTPError):
        error = error.__cause__
    if error is None:
        return None
    status = error.response.status_code
    return error.response if status in (408, 429) or status >= 500 else None


def _download_bar(show: bool) -> Any:
    class Bar(tqdm):  # type: ignore[type-arg]
        """A progress bar that shows only once a download takes a while."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "disable": not show, "delay": _QUIET_SECONDS})

        def refresh(self, *args: Any, **kwargs: Any) -> None:
            # The hub's client redraws by itself, which would show empty bars for cached files.
            if self.format_dict.get("elapsed", 0) >= _QUIET_SECONDS:
                super().refresh(*args, **kwargs)

    return Bar
