"""Models and datasets over HTTP, with the real clients against servers on loopback."""

import base64
import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import bimim
from finetune.commands import download
from helpers.imagery import write_class_directories
from helpers.servers import RangeFileHandler, serve_directory, serve_http


class HubHandler(BaseHTTPRequestHandler):
    """The subset of the Hugging Face Hub API that uploads and downloads one repository."""

    def send_body(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/api/repos/create":
            server.created = json.loads(body)
            self.send_body({"url": f"{server.url}/lab/model"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.send_body(
                {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            commit = hashlib.sha1(body).hexdigest()
            server.commits[commit] = {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.send_body({"commitUrl": f"{server.url}/lab/model/commit/{commit}", "commitOid": commit})
        else:
            self.send_body({})

    def do_GET(self):
        repository, _, file_path = self.path.partition("/resolve/")
        revision, _, name = file_path.partition("/")
        commit = [*self.server.commits][-1] if revision == "main" and self.server.commits else revision
        if repository != "/lab/model" or name not in self.server.commits.get(commit, {}):
            return self.send_body({}, 404, **{"X-Error-Code": "RepoNotFound"})
        content = self.server.commits[commit][name]
        return self.send_body(content, **{"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_http(HubHandler) as server:
        server.commits = {}
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,  # the environment may set any value
            "HF_HOME": str(tmp_path / "home"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_testing")
        monkeypatch.chdir(tmp_path)
        yield server


def has_equal_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def test_published_model_loads_by_id_by_revision_and_offline(
    run_cli, hub, pretrained_run, classifier_directory, monkeypatch
):
    run_cli("publish", pretrained_run, "lab/model")
    (first_commit,) = hub.commits
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert hub.commits[first_commit].keys() == {"config.json", "model.safetensors", "README.md"}
    run_cli("publish", classifier_directory / "run", "lab/model")
    card = [*hub.commits.values()][-1]["README.md"].decode()
    assert "| B8A | Sentinel-2 |" in card and "| OA |" in card and str(classifier_directory) not in card
    assert has_equal_weights(
        bimim.from_pretrained("lab/model", revision=first_commit), bimim.from_pretrained(pretrained_run)
    )
    assert has_equal_weights(bimim.from_pretrained(f"lab/model@{first_commit}"), bimim.from_pretrained(pretrained_run))
    run_cli("predict", "lab/model", classifier_directory / "data", "--out", "chips.csv")
    assert "lab/other is not a local directory" in run_cli.run_expecting_error(
        "predict", "lab/other", classifier_directory / "data", "--out", "x.csv"
    )
    hub.commits.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert has_equal_weights(bimim.from_pretrained("lab/model"), bimim.from_pretrained(classifier_directory / "run"))


def test_url_requires_checksum_and_is_cached(pretrained_run, tmp_path):
    archive = Path(shutil.make_archive(tmp_path / "served/model", "zip", pretrained_run, "model"))
    checksum, cache = hashlib.sha256(archive.read_bytes()).hexdigest(), {"cache_dir": tmp_path / "cache"}
    with serve_directory(archive.parent, drops=2) as server:
        url = f"{server.url}/model.zip"
        with pytest.raises(bimim.UserError, match="#sha256="):
            bimim.from_pretrained(url, **cache)
        bimim.from_pretrained(f"{url}#sha256={checksum}", **cache)
        with pytest.raises(bimim.UserError, match="discarded"):
            bimim.from_pretrained(f"{url}#sha256={'0' * 64}", **cache)
    assert has_equal_weights(
        bimim.from_pretrained(f"{url}#sha256={checksum}", **cache), bimim.from_pretrained(pretrained_run)
    )


def test_dataset_download_resumes_after_dropped_connection(run_cli, finetune_arguments, tmp_path, monkeypatch):
    archive = Path(shutil.make_archive(tmp_path / "served/set", "zip", write_class_directories(tmp_path / "source")))
    range_headers = []

    class RecordingHandler(RangeFileHandler):
        def do_GET(self):
            range_headers.append(self.headers["Range"])
            super().do_GET()

    with serve_directory(archive.parent, drops=1, handler=RecordingHandler) as server:
        files = {f"{server.url}/set.zip": hashlib.md5(archive.read_bytes()).hexdigest()}
        monkeypatch.setitem(download.DATASETS, "eurosat", files)
        for _ in range(2):
            run_cli("download", "EuroSAT", "--out", tmp_path / "data")
    assert range_headers == [None, f"bytes={archive.stat().st_size // 2}-"]
    assert "18 chips for training" in run_cli(
        *finetune_arguments, "--data", tmp_path / "data", "--out", tmp_path / "run"
    )
    assert "Fetch it yourself" in run_cli.run_expecting_error("download", "fmow", "--out", tmp_path / "other")


def test_bundled_checksums_match_real_eurosat_split_files(run_cli, sample_directory, tmp_path):
    with serve_directory(sample_directory / "eurosat_splits") as server:
        assert "EuroSATallBands.zip: HTTP Error 404" in run_cli.run_expecting_error(
            "download", "eurosat", "--mirror", server.url, "--out", tmp_path
        )
    assert len(list(tmp_path.glob("eurosat-*.txt"))) == 6
