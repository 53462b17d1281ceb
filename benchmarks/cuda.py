"""Pretraining, fine-tuning, mapping and reading on one GPU, beside compiled baselines. It needs no network."""

import json
import logging
import multiprocessing
import os
import sys
from argparse import ArgumentParser
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks import mapping, streaming
from benchmarks.common import print_table
from benchmarks.cuda_jobs import CLASS_COUNT, DEVICE, IMAGE_SIZE, Job, measure_job
from benchmarks.steps import measure_matmul_rate
from benchmarks.tile import FULL_TILE_SIZE
from bimim.cli import dispatch_command

_PRETRAIN = "pretrain --compile=true --data={directory}/shards --config="
_FINETUNE = "finetune --compile=true --init=random --model.name=vit_base --data={directory}"
JOBS = {
    "satmae": Job(256, 30),
    "mae": Job(256, 60, baseline="satmae"),
    "vit_base_described": Job(256, 100, _PRETRAIN + "vit_base_described", "satmae"),
    "vit_base": Job(256, 150, _PRETRAIN + "vit_base", "satmae"),
    "small": Job(256, 500, _PRETRAIN + "small"),  # 500 steps hold one checkpoint and one preview
    "tiny": Job(256, 1000, _PRETRAIN + "tiny"),
    "satmae_classifier": Job(128, 30),
    "classify": Job(128, 150, _FINETUNE + "/classes/labels.csv", "satmae_classifier"),
    "segment": Job(128, 150, _FINETUNE + "/chips --image-size=96"),
}
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["pretrain.main", "finetune.main", "torch._inductor.compile_fx"])


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    job_names = [*JOBS, "requeue", "mapping", "reading"]
    parser.add_argument("--jobs", nargs="+", choices=job_names, default=job_names)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-cuda.json"), help="Rewritten after each job.")
    arguments = parser.parse_args()
    if DEVICE.type != "cuda":
        sys.exit("error: this benchmark needs a CUDA GPU, and torch finds none. `make benchmark` runs on a CPU.")
    run_benchmark({name: job for name, job in JOBS.items() if name in arguments.jobs}, arguments.jobs, arguments.out)


def run_benchmark(jobs: dict[str, Job], requested: list[str], output_path: Path) -> None:
    results: dict[str, Any] = {}

    def record_result(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        output_path.parent.mkdir(parents=True, exist_ok=True)
        output_path.write_text(json.dumps(results, indent=1))
        print(name, json.dumps({key: value for key, value in result.items() if key != "kernel_seconds"}), flush=True)

    device_name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    record_result(
        "machine", {"card": device_name, "torch": torch.__version__, "matmul_rate": measure_matmul_rate("auto", DEVICE)}
    )
    with TemporaryDirectory() as name:
        directory = Path(name)
        _write_inputs(directory)
        _measure_training(jobs, directory, record_result)
        if "requeue" in requested and "tiny" in jobs:  # the same run on a machine that has compiled nothing
            requeued = {"tiny": Job(jobs["tiny"].batch_size, 1, jobs["tiny"].command)}
            for checkpoint in (directory / "tiny").glob("checkpoints"):
                checkpoint.rename(directory / "unused")
            _measure_training(requeued, directory, lambda _, result: record_result("requeue", result), "requeue")
        if "mapping" in requested:
            record_result("mapping", mapping.measure_mapping(directory / "mapping", FULL_TILE_SIZE))
        if "reading" in requested:
            record_result("reading", streaming.measure_node_reading(directory / "shards"))
    _print_training_table(jobs, results)
    if failed := [name for name in jobs if name not in results]:
        sys.exit(f"error: these jobs failed: {', '.join(failed)}.")


def _write_inputs(directory: Path) -> None:
    dispatch_command(["simulate", "--out", f"{directory}/scenes", "--scenes", "8", "--size", "1536"])
    dispatch_command(["shard", f"{directory}/scenes/images", "--chip", str(IMAGE_SIZE), "--out", f"{directory}/shards"])
    dispatch_command(["simulate", "--out", f"{directory}/chips", "--scenes", "240", "--size", str(IMAGE_SIZE)])
    paths = sorted(directory.glob("chips/images/*.tif"))
    rows = [f"{path},class_{index % CLASS_COUNT}" for index, path in enumerate(paths)]
    (directory / "classes").mkdir()  # apart from the masks, which have their own class names
    (directory / "classes/labels.csv").write_text("\n".join(["path,label", *rows]))


def _measure_training(jobs: dict[str, Job], directory: Path, record_result: Any, cache_name: str = "kernels") -> None:
    """All jobs compile at once. Then they are timed one at a time, while the others wait."""
    workers = {}
    for name, job in jobs.items():
        connection, worker_connection = _PROCESSES.Pipe()
        process = _PROCESSES.Process(target=_run_worker, args=(name, job, directory, cache_name, worker_connection))
        process.start()
        worker_connection.close()
        workers[name] = process, connection
    compiled = {name: worker for name, worker in workers.items() if _receive_message(worker[1])}
    for name, (process, connection) in compiled.items():
        connection.send(True)
        if result := _receive_message(connection):
            record_result(name, result)
        process.terminate()  # it has sent its result, and an orderly exit waits for the compiler's workers
        process.join()


def _receive_message(connection: Connection) -> Any:
    """Return None if the worker has failed; it prints its own traceback."""
    try:
        return connection.recv()
    except EOFError:
        return None


def _run_worker(name: str, job: Job, directory: Path, cache_name: str, connection: Connection) -> None:
    def wait_for_turn() -> None:
        connection.send(True)
        connection.recv()

    os.environ.update(
        XDG_CACHE_HOME=str(directory), TORCHINDUCTOR_CACHE_DIR=str(directory / cache_name), TQDM_DISABLE="1"
    )
    os.environ["TRITON_CACHE_DIR"] = str(directory / cache_name / "triton")
    logging.disable(logging.INFO)
    torch._inductor.config.compile_threads = 4
    torch._functorch.config.force_non_lazy_backward_lowering = True  # no job holds activations while it compiles
    connection.send(measure_job(name, job, directory, wait_for_turn))


def _print_training_table(jobs: dict[str, Job], results: dict[str, Any]) -> None:
    rows, peak_rate = [], results["machine"]["matmul_rate"]
    for name, job in jobs.items():
        if result := results.get(name):
            rate = result["images_per_second"]
            ratio = rate / results[job.baseline]["images_per_second"] if job.baseline in results else ""
            fractions = (
                result["data_wait_share"],
                result["busy_share"],
                6 * result["multiply_adds"] * rate / peak_rate,
            )
            percentages = [f"{fraction:.1%}" for fraction in fractions]
            rows.append([name, f"{rate:,.0f}", ratio, result["peak_gb"], *percentages, result["first_step_seconds"]])
    header = ["job", "images/s", "ratio", "peak GB", "data wait", "GPU busy", "of matmul rate", "first step, s"]
    print_table(header, rows)
    print(f"\n{results['machine']['card']}: measured matmul rate {peak_rate / 1e12:,.0f} TFLOP/s in bfloat16")


if __name__ == "__main__":
    main()
