"""Real processes: ranks, signals, kills and machines."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.kills import run_kill_trial
from benchmarks.ranks import RankGroup
from helpers.imagery import get_chip_indices, read_json, write_chips
from helpers.runs import assert_same_weights, omit_data, run_distributed_job
from pretrain.task import PretrainingTask

ROOT = Path(__file__).parents[2]


def test_ranks_and_accumulation_give_single_rank_gradients(pretrain_arguments, tmp_path):
    # With no momentum and no clipping, Adam's first moment is the last gradient itself.
    arguments = [*pretrain_arguments, "--steps", 4, "--batch-size", 7, "--log-every", 1]
    arguments += ["--optimizer.betas", "[0,0.9]", "--optimizer.clip", "null", "--optimizer.lr", 1e-6]
    results = []
    for ranks, accumulate in ((1, 1), (2, 1), (2, 2)):
        run = tmp_path / f"{ranks}-{accumulate}"
        output = run_distributed_job(ranks, [*arguments, "--accumulate", accumulate, "--out", run], tmp_path)
        assert f"world size {ranks}" in output and read_json(run / "metrics.json")["world_size"] == ranks
        moments = load_file(run / "checkpoints/step-4/optimizer.safetensors")
        events = EventAccumulator(str(run / "tensorboard")).Reload()
        logged = [[point.value for point in events.Scalars(f"train/{name}")] for name in ("learning_rate", "loss")]
        results.append(({name: value for name, value in moments.items() if name.endswith("/exp_avg")}, *logged))
    for gradients, rates, losses in results[1:]:
        assert rates == results[0][1] and len(rates) == 4 and losses == pytest.approx(results[0][2], rel=1e-5)
        assert gradients.keys() == results[0][0].keys()
        for name, expected in results[0][0].items():
            assert (gradients[name] - expected).norm() < 1e-3 * expected.norm(), name


def use_eager_compile_backend(rank):
    torch.compile = partial(torch.compile, backend="eager")


def test_compiled_ranks_save_uncompiled_parameter_names(pretrain_arguments, pretrained_run, tmp_path):
    run_distributed_job(
        2, [*pretrain_arguments, "--compile", "--out", tmp_path / "run"], tmp_path, use_eager_compile_backend
    )
    names = [
        load_file(run / "checkpoints/step-6/model.safetensors").keys() for run in (tmp_path / "run", pretrained_run)
    ]
    assert names[0] == names[1]
    assert_same_weights(tmp_path / "run", pretrained_run, 1e-3)


def inject_nan_loss(steps, rank):
    prepare_batch, compute_loss = PretrainingTask.prepare_batch, PretrainingTask.compute_loss

    def set_loss_factor(self, batch, step):
        self.factor = torch.nan if rank == 1 and step.index in steps else 1
        return prepare_batch(self, batch, step)

    PretrainingTask.prepare_batch = set_loss_factor
    PretrainingTask.compute_loss = lambda self, *arguments: compute_loss(self, *arguments) * self.factor


def test_nan_on_one_rank_is_skipped_by_all_up_to_the_limit(pretrain_arguments, tmp_path):
    arguments = [*pretrain_arguments, "--save-every", 1, "--keep", 9, "--max-skipped-steps", 3]
    run_distributed_job(2, [*arguments, "--out", tmp_path / "once"], tmp_path, partial(inject_nan_loss, [2]))
    before, after, last = (
        load_file(tmp_path / f"once/checkpoints/step-{step}/model.safetensors") for step in (2, 3, 6)
    )
    torch.testing.assert_close(before, after, atol=0, rtol=0)
    assert all(value.isfinite().all() for value in last.values())
    assert not torch.equal(last["decoder.bias"], after["decoder.bias"])
    assert read_json(tmp_path / "once/metrics.json")["skipped_steps"] == 1

    job = RankGroup(2, [*arguments, "--out", tmp_path / "often"], tmp_path, partial(inject_nan_loss, range(2, 6)))
    assert job.wait_for_exit() == [2, 2] and "not finite" in job.output and "Traceback" not in job.output
    torch.testing.assert_close(
        load_file(tmp_path / "often/checkpoints/step-4/model.safetensors"), before, atol=0, rtol=0
    )


def log_chips_and_stop(directory, stop_step, rank):
    prepare_batch = PretrainingTask.prepare_batch

    def log_chips(self, batch, step):
        with (directory / f"seen-{rank}").open("a") as file:
            file.writelines(f"{index}\n" for index in get_chip_indices(batch))
        if step.index == stop_step and rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return prepare_batch(self, batch, step)

    PretrainingTask.prepare_batch = log_chips


def test_run_resumes_with_another_rank_count_without_repeating_chips(run_cli, pretrain_arguments, tmp_path):
    arguments = [*pretrain_arguments, "--steps", 8, "--out", tmp_path / "run"]
    assert "Saved step 3 and stopped" in run_distributed_job(
        2, arguments, tmp_path, partial(log_chips_and_stop, tmp_path, 2)
    )
    assert "world size 3" in run_distributed_job(3, arguments, tmp_path, partial(log_chips_and_stop, tmp_path, None))
    chip_indices = [int(line) for path in tmp_path.glob("seen-*") for line in path.read_text().split()]
    assert sorted(chip_indices) == list(range(64))
    run_cli(*arguments, "--out", tmp_path / "alone")
    assert_same_weights(tmp_path / "run", tmp_path / "alone", 1e-3)


def test_one_shard_supplies_two_ranks_with_two_workers(run_cli, pretrain_arguments, tmp_path):
    assert "1 shard " in run_cli("shard", write_chips(tmp_path / "chips", 11), "--out", tmp_path / "shards")
    run_distributed_job(
        2,
        [*omit_data(pretrain_arguments), "--data", tmp_path / "shards", "--workers", 2, "--out", tmp_path / "run"],
        tmp_path,
    )
    assert read_json(tmp_path / "run/metrics.json")["samples_seen"] == 48


def misreport_world_size(rank):
    os.environ.update(WORLD_SIZE="2", RANK="0", LOCAL_RANK="0", LOCAL_WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def test_unconnected_ranks_are_rejected(pretrain_arguments, tmp_path):
    job = RankGroup(1, [*pretrain_arguments, "--out", tmp_path / "run"], tmp_path, misreport_world_size)
    assert job.wait_for_exit() == [2] and "would train alone" in job.output and not (tmp_path / "run").exists()


def start_long_job(rank_count, pretraining, directory):
    job = RankGroup(
        rank_count, [*pretraining, "--steps", 5000, "--save-every", 2, "--out", directory / "run"], directory
    )
    job.wait_until(lambda: any((directory / "run/checkpoints").glob("step-*")))
    return job


def test_sigterm_to_one_rank_saves_and_stops_all(pretrain_arguments, tmp_path):
    job = start_long_job(2, pretrain_arguments, tmp_path)
    job.processes[1].terminate()
    assert job.wait_for_exit(60) == [0, 0]
    step = int(job.output.partition("Saved step ")[2].split()[0])
    assert (tmp_path / f"run/checkpoints/step-{step}").is_dir()


def test_killed_rank_ends_the_job_with_a_message(pretrain_arguments, tmp_path):
    job = start_long_job(2, pretrain_arguments, tmp_path)
    job.processes[1].kill()
    assert job.wait_for_exit(60)[0] == 2 and "lost contact" in job.output and "Traceback" not in job.output


@pytest.mark.parametrize("ranks", [1, 2])
def test_kills_do_not_change_the_final_weights(shard_directory, tmp_path, ranks):
    kill_count, _, is_identical = run_kill_trial(shard_directory, tmp_path, ranks, kill_count=3)
    assert kill_count and is_identical


def limit_file_size_after_step_two(rank):
    prepare_batch = PretrainingTask.prepare_batch

    def limit_file_size(self, batch, step):
        if step.index == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        return prepare_batch(self, batch, step)

    PretrainingTask.prepare_batch = limit_file_size


def test_full_disk_keeps_the_previous_checkpoint(run_cli, pretrain_arguments, pretrained_run, tmp_path):
    arguments = [*pretrain_arguments, "--save-every", 2, "--keep", 1, "--out", tmp_path / "run"]
    job = RankGroup(2, arguments, tmp_path, limit_file_size_after_step_two)
    assert job.wait_for_exit() == [2, 2] and "Could not save step 4" in job.output
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-2"]
    run_cli(*arguments)
    assert_same_weights(tmp_path / "run", pretrained_run, 1e-3)


@pytest.fixture
def network_namespaces():
    """Two network namespaces joined by a veth pair. They confine the launcher, which binds all interfaces."""
    names = [f"bimim-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("cannot make network namespaces")
    commands = [f"netns add {names[1]}", f"link add veth0 netns {names[0]} type veth peer name veth0 netns {names[1]}"]
    for index, name in enumerate(names, 1):
        commands += [
            f"-n {name} {change}"
            for change in (f"addr add 10.99.0.{index}/24 dev veth0", "link set veth0 up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            pids = subprocess.run(["ip", "netns", "pids", name], capture_output=True, text=True).stdout.split()
            subprocess.run(["kill", "-9", *pids], capture_output=True)
            subprocess.run(["ip", "netns", "delete", name])


def build_environment(*directories, **variables):
    path = os.pathsep.join([*map(str, directories), str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {"PATH": path, "ACCELERATE_USE_CPU": "true"} | variables


def test_documented_two_rank_command_trains(network_namespaces, shard_directory, tmp_path):
    page = (ROOT / "docs/cluster.md").read_text().replace("\\\n", "")
    command = next(line for line in page.splitlines() if line.startswith("ACCELERATE_USE_CPU=true"))
    command = command.replace("data/eurosat", str(shard_directory))
    command += f" --out {tmp_path} --steps 2 --batch-size 4"
    launch = ["ip", "netns", "exec", network_namespaces[0], "bash", "-c", command]
    result = subprocess.run(launch, cwd=ROOT, env=build_environment(), capture_output=True, text=True, timeout=240)
    assert result.returncode == 0 and "world size 2" in result.stderr, result.stderr


def test_slurm_script_trains_on_two_machines_and_requeues(network_namespaces, pretrain_arguments, tmp_path):
    stub_scripts = {
        "scontrol": f'if [ "$1" = show ]; then printf "10.99.0.%s\\n" 1 2; else echo "$@" > {tmp_path}/requeued; fi',
        "srun": f'shift\nSLURM_NODEID=1 ip netns exec {network_namespaces[1]} "$@" &\n'
        f'SLURM_NODEID=0 ip netns exec {network_namespaces[0]} "$@" && wait $!',
    }
    for name, script in stub_scripts.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1", "SLURM_JOB_ID": "7"}
    run, log = tmp_path / "run", tmp_path / "log"
    command = [
        "bash",
        "configs/slurm/pretrain.sbatch",
        run,
        *pretrain_arguments[1:],
        "--steps",
        9000,
        "--save-every",
        5,
    ]
    variables = build_environment(tmp_path, GLOO_SOCKET_IFNAME="veth0", **slurm)
    with log.open("w") as output:
        job = subprocess.Popen([*map(str, command)], cwd=ROOT, env=variables, stdout=output, stderr=output)
    deadline = time.monotonic() + 240
    while job.poll() is None and not any(run.glob("checkpoints/step-*")) and time.monotonic() < deadline:
        time.sleep(0.1)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == 0, log.read_text()
    assert "world size 2" in log.read_text() and "and stopped" in log.read_text()
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
