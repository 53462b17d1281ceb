"""Streaming and pretraining from indexes: local, over HTTP, from S3 and from the Hub, and on several ranks."""

import json
import os
from functools import partial
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import numpy as np
import pytest

import bimim
from bimim.cli import dispatch_command
from bimim.training.task import split_batch
from helpers.imagery import flip_byte, read_json
from helpers.public_sets import read_epoch, write_npy_tars, write_ssl4eo
from helpers.runs import assert_same_weights, block_raster_library, run_distributed_job
from helpers.servers import RangeFileHandler, serve_directory, serve_http
from shards.indexing import members
from shards.loader import ShardLoader

TRAINING = ["--image-size", 16, "--mask.unit", 8, "--batch-size", 4, "--bands", "B02,B03,B04,VV", "--two-dates"]


@pytest.fixture(scope="module")
def set_directory(tmp_path_factory):
    return write_ssl4eo(tmp_path_factory.mktemp("ssl4eo") / "train", 12)


@pytest.fixture(scope="module")
def local_index(set_directory):
    return bimim.build_index([set_directory / "S2L2A", set_directory / "S1GRD"], set_directory.parent / "index")


@pytest.fixture(scope="module")
def reference_run(local_index):
    run = local_index.directory.with_name("run")
    dispatch_command([*map(str, ["pretrain", "--data", local_index.directory, *TRAINING, "--steps", 4, "--out", run])])
    return run


def assert_same_stream(index, local_index):
    np.testing.assert_array_equal(read_epoch(index), read_epoch(local_index))
    assert len({ShardLoader([str(result.directory)], None, 1).fingerprint for result in (index, local_index)}) == 1


def test_batch_is_independent_of_ranks_and_of_earlier_steps(local_index):
    whole, divided = (ShardLoader([str(local_index.directory)], "all", 7, 3, two_dates=True) for _ in range(2))
    batch = [whole.read_batch(step, range(7)) for step in range(4)][-1]
    parts = [divided.read_batch(3, part) for rank in (0, 1) for part in split_batch(7, rank, 2, 2)]
    for select in (lambda chips: chips, lambda chips: chips.second_date):
        np.testing.assert_array_equal(
            np.concatenate([select(part).decode_chips() for part in parts]), select(batch).decode_chips()
        )


def test_run_indexes_signed_urls_resumes_and_equals_the_local_run(
    run_cli, set_directory, reference_run, tmp_path, monkeypatch
):
    class SignedHandler(RangeFileHandler):
        def parse_request(self):
            return super().parse_request() and (self.path.endswith("?sig=secret") or self.send_error(403))

    def stop_after_first_step(loader, step, sample_range, read_batch=ShardLoader.read_batch):
        if step == 1:
            (tmp_path / "run/stop").touch()
        return read_batch(loader, step, sample_range)

    with serve_directory(set_directory, handler=SignedHandler) as server:
        pattern = f"{server.url}/{{S2L2A,S1GRD}}/ssl4eos12_shard_{{000001..000003}}.tar?sig=secret"
        command = ["pretrain", "--data", pattern, *TRAINING, "--steps", 4, "--workers", 0, "--out", tmp_path / "run"]
        with monkeypatch.context() as patch:
            patch.setattr(ShardLoader, "read_batch", stop_after_first_step)
            assert "12 samples in 6 files" in (output := run_cli(*command)) and "Saved step 2" in output
        assert "Resuming" in (output := run_cli(*command)) and "Indexing" not in output
    assert_same_weights(tmp_path / "run", reference_run)
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))


def test_two_ranks_index_together_and_train_like_one(set_directory, reference_run, tmp_path):
    arguments = ["pretrain", "--data", set_directory, *TRAINING, "--steps", 4, "--out", tmp_path / "run"]
    run_distributed_job(2, arguments, tmp_path, block_raster_library)
    assert len([*(tmp_path / "run/index/scans").iterdir()]) == 6
    assert_same_weights(tmp_path / "run", reference_run, tolerance=1e-3)
    assert read_json(tmp_path / "run/metrics.json")["loss_first"] == pytest.approx(
        read_json(reference_run / "metrics.json")["loss_first"], rel=1e-4
    )


def test_resumed_run_rejects_a_changed_tar(run_cli, tmp_path):
    tars = write_npy_tars(tmp_path / "tars")
    command = ["pretrain", "--data", tars, *TRAINING[:6], "--steps", 1, "--out", tmp_path / "run"]
    assert "--file-bands s2-l2a" in run_cli.run_expecting_error(*command)
    command += ["--file-bands", "s2-l2a"]
    assert "several dates" in run_cli.run_expecting_error(*command, "--two-dates")
    run_cli(*command)
    flip_byte(tars / "2.tar", 5000)
    assert f"{tars}/2.tar has changed" in run_cli.run_expecting_error(*command, "--steps", 2)


def test_http_directory_is_listed_and_read_by_range(set_directory, local_index, tmp_path, monkeypatch):
    monkeypatch.setattr(members, "_MAX_SINGLE_REQUEST_BYTES", 0)  # as for members of real size
    monkeypatch.setattr(members, "_ZIP_TAIL_BYTES", 1000)
    with serve_directory(set_directory, handler=RangeFileHandler) as server:
        assert_same_stream(bimim.build_index(server.url, tmp_path / "index", modalities="S2L2A,S1GRD"), local_index)
        assert not any(path.endswith(".tar") for path in server.requests)  # it counts entire files
    with serve_directory(set_directory) as server, pytest.raises(bimim.UserError, match="ignores range requests"):
        bimim.build_index(f"{server.url}/S2L2A", tmp_path / "other")


def test_public_s3_bucket_needs_no_credentials(set_directory, local_index, tmp_path, monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    (store := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = f"http://127.0.0.1:{store.get_host_and_port()[1]}"
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    try:
        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        client = boto3.Session(region_name="us-east-1", **keys).client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="public", ACL="public-read")
        for path in set_directory.glob("*/*.tar"):
            client.put_object(
                Bucket="public", Key=f"train/{path.parent.name}/{path.name}", Body=path.read_bytes(), ACL="public-read"
            )
        index = bimim.build_index("s3://public/train", tmp_path / "index", modalities="S2L2A,S1GRD")
        assert_same_stream(index, local_index)
        key, content = f"train/{path.parent.name}/{path.name}", path.read_bytes()[::-1]
        client.put_object(Bucket="public", Key=key, Body=content, ACL="public-read")
        with pytest.raises(bimim.UserError, match=f"s3://public/{key} has changed"):
            read_epoch(index)
    finally:
        store.stop()


class HubHandler(RangeFileHandler):
    """Serves its directory as the dataset `owner/set`, through the parts of the Hub's API that HfFileSystem calls."""

    def translate_path(self, path):
        return super().translate_path(path.removeprefix("/datasets/owner/set/resolve/main"))

    def describe_paths(self, paths):
        entries = [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": str(path.relative_to(self.directory)),
                "oid": "0" * 40,
                "size": path.stat().st_size,
            }
            for path in paths
            if path.exists()
        ]
        self.send_json(entries)

    def send_json(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        route = unquote(urlsplit(self.path).path)
        if "/tree/main" in route:
            return self.describe_paths(Path(self.directory, route.partition("/tree/main")[2].strip("/")).iterdir())
        if route.startswith("/api/"):
            return self.send_json({"id": "owner/set", "sha": "0" * 40})
        start, stop = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.server.requests["largest"] = max(self.server.requests["largest"], stop - start)
        return super().do_GET()

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.describe_paths(Path(self.directory, name) for name in form["paths"])


def test_hub_dataset_is_read_by_range(set_directory, local_index, tmp_path, monkeypatch):
    with serve_http(partial(HubHandler, directory=set_directory.parent)) as server:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
        index = bimim.build_index("hf://datasets/owner/set/train/{S2L2A,S1GRD}", tmp_path / "index")
        assert_same_stream(index, local_index)
    assert server.requests["largest"] < next(set_directory.glob("S2L2A/*")).stat().st_size / 3
