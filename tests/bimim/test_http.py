"""The retry policy and progress bars. No test here opens a connection."""

import errno
import sys
from threading import Event
from urllib.error import HTTPError

import pytest

from bimim.utils.http import call_with_retries, redact_url
from bimim.utils.iteration import create_progress_bar


class RecordingEvent(Event):
    """Records each delay in place of waiting."""

    def __init__(self):
        super().__init__()
        self.delays = []

    def wait(self, timeout):
        self.delays.append(timeout)


def create_http_error(status):
    return HTTPError("file.tar", status, "", {}, None)


def record_delays(error, retry_count, event):
    def raise_error():
        raise error

    with pytest.raises(type(error)):
        call_with_retries(raise_error, "file.tar", retry_count, event)
    return event.delays


@pytest.mark.parametrize("error", [ConnectionResetError(), TimeoutError(), *map(create_http_error, (429, 503))])
def test_transient_error_is_retried_with_capped_exponential_backoff(error):
    expected_delays = [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert record_delays(error, 9, RecordingEvent()) == pytest.approx(expected_delays, abs=0.2)


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(),
        PermissionError(),
        OSError(errno.ENOSPC, "No space left"),
        KeyboardInterrupt(),
        *map(create_http_error, (401, 403, 404)),
    ],
)
def test_permanent_error_is_not_retried(error):
    assert record_delays(error, 3, RecordingEvent()) == []


def test_cancellation_ends_retries():
    cancelled = RecordingEvent()
    cancelled.set()
    assert record_delays(TimeoutError(), 3, cancelled) == []


def test_redact_url_removes_credentials_and_query():
    assert redact_url("s3://key:secret@bucket/a.zip?signature=1#sha256=0") == "s3://bucket/a.zip#sha256=0"
    assert redact_url("data/a@b?.tif") == "data/a@b?.tif"


def test_progress_bar_uses_tqdm_auto_and_redraws_often_in_notebook(monkeypatch):
    monkeypatch.setattr("tqdm.auto.tqdm", dict)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: False)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert create_progress_bar("Reading")["mininterval"] == 20
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    assert create_progress_bar("Reading")["mininterval"] == 0.2
