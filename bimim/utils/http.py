"""The retry policy for all remote reads, and resumable downloads with a checksum."""

import hashlib
import logging
import re
from collections.abc import Callable
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from threading import Event
from typing import TypeVar
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from filelock import FileLock

from bimim.errors import UserError, require
from bimim.utils.files import DISK_FULL_ERRORS
from bimim.utils.iteration import create_progress_bar

log = logging.getLogger(__name__)
Result = TypeVar("Result")
TIMEOUT_SECONDS = 60  # for connecting and for each read, not for an entire transfer


def call_with_retries(
    action: Callable[[], Result], description: str, retry_count: int = 4, cancelled: Event | None = None
) -> Result:
    """Call `action`, and retry up to `retry_count` times after transient errors. The last error is re-raised.

    The delay doubles from 0.25 s to 30 s, with jitter. Setting `cancelled` ends the delay and the retries.
    """
    import tenacity  # most commands import this module for `redact_url` alone

    cancelled = cancelled or Event()
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient_error),
        stop=tenacity.stop_after_attempt(retry_count + 1) | tenacity.stop_when_event_set(cancelled),
        sleep=tenacity.sleep_using_event(cancelled),
        wait=tenacity.wait_exponential(0.25, max=30) + tenacity.wait_random(0, 0.2),
        before_sleep=lambda _: log.warning(f"Fetching {description} failed; trying again."),
        reraise=True,
    )(action)


def is_missing_file(error: BaseException) -> bool:
    # fsspec also reports a failed HTTP request as a missing file, with the actual error as its cause.
    cause = error.__cause__
    is_failed_request = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    return isinstance(error, FileNotFoundError) and not (is_failed_request and getattr(cause, "status", 0) != 404)


def _is_transient_error(error: BaseException) -> bool:
    """Return whether a retry can succeed: not after a missing file, denied access, a full disk or an interrupt."""
    is_rejected = getattr(error.__cause__ or error, "status", 0) in (401, 403, 404, 410)
    is_denied = isinstance(error, PermissionError) or "Credentials" in type(error).__name__
    is_disk_full = getattr(error, "errno", None) in DISK_FULL_ERRORS
    return isinstance(error, Exception) and not (is_missing_file(error) or is_rejected or is_denied or is_disk_full)


def redact_url(location: str) -> str:
    """Return `location` without a URL's credentials and query string, for messages and stored files."""
    return re.sub(r"(?<=://)[^/]*@|\?[^#]*", "", location) if "://" in location else location


def download_file(url: str, target: Path, algorithm: str, checksum: str) -> Path:
    """Download `url` to `target` unless it exists. `target` is created only if its `algorithm` digest is `checksum`."""
    name, temporary_path = redact_url(url), target.with_name(f"{target.name}.download")
    require(url.startswith(("http://", "https://")), f"{name} is not an http or https address.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        if target.exists():
            require(_has_checksum(target, algorithm, checksum), f"{target} is not the published file. Move it away.")
            return target
        try:
            call_with_retries(lambda: _resume_download(url, temporary_path), name)
        except (URLError, HTTPException, ConnectionError, TimeoutError) as error:
            raise UserError(f"Could not download {name}: {error}. Run the command again to resume.") from None
        if not _has_checksum(temporary_path, algorithm, checksum):
            temporary_path.unlink()
            raise UserError(f"{name} does not have the {algorithm} checksum {checksum}, and was discarded.")
        return temporary_path.rename(target)


def _resume_download(url: str, path: Path) -> None:
    offset = path.stat().st_size if path.exists() else 0
    request = Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        response = urlopen(request, timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        if error.code == 416:  # `path` is already complete
            return
        raise
    offset = offset if response.status == 206 else 0
    total = None if response.length is None else offset + response.length
    progress_bar = create_progress_bar(path.stem, total=total, initial=offset, unit="B", unit_scale=True)
    with response, progress_bar, path.open("ab" if offset else "wb") as file:
        while chunk := response.read(2**20):
            progress_bar.update(file.write(chunk))
        if response.length:
            raise IncompleteRead(b"", response.length)


def _has_checksum(path: Path, algorithm: str, checksum: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == checksum.lower()
