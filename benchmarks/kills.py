"""Kill pretraining at random times, on one and two ranks, and compare its weights with an uninterrupted run's."""

import random
import sys
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import print_table
from benchmarks.ranks import RankGroup
from bimim.cli import dispatch_command


def run_kill_trial(
    shard_directory: Path,
    directory: Path,
    rank_count: int,
    kill_count: int,
    seed: int = 0,
    flags: Sequence[object] = (),
    after_checkpoint: bool = False,
) -> tuple[int, int, bool]:
    """Return the number of kills of a running job, the number during a checkpoint, and whether the weights match.

    With `after_checkpoint`, each job saves a checkpoint before it is killed, however slow its steps are.
    """
    generator = random.Random(seed)
    options = [
        "pretrain",
        "--data",
        shard_directory,
        "--steps",
        10 + 12 * kill_count,
        "--batch-size",
        8,
        "--image-size",
        32,
    ]
    options += ["--save-every", 2, "--drop-path", 0.1, *flags]
    running_kill_count = checkpoint_kill_count = 0

    def list_checkpoints() -> set[Path]:
        return {*directory.glob("interrupted/checkpoints/[!.]*")}

    for _ in range(kill_count):
        checkpoints = list_checkpoints()
        job = RankGroup(rank_count, [*options, "--out", directory / "interrupted"], directory)
        if after_checkpoint:
            job.wait_until(lambda checkpoints=checkpoints: list_checkpoints() - checkpoints)
        elif generator.random() < 0.8:  # the other kills come while the job is starting
            job.wait_until(lambda job=job: "Training:" in job.output)
        time.sleep(generator.uniform(0, 0.25))
        running_kill_count += job.is_running
        job.kill_processes()
        checkpoint_kill_count += any((directory / "interrupted/checkpoints").glob(".*"))
    for name in ("interrupted", "uninterrupted"):
        job = RankGroup(rank_count, [*options, "--out", directory / name], directory)
        if any(job.wait_for_exit(900)):
            raise RuntimeError(job.output)
    weights = {(directory / name / "model/model.safetensors").read_bytes() for name in ("interrupted", "uninterrupted")}
    return running_kill_count, checkpoint_kill_count, len(weights) == 1


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kill_count = parser.parse_args().kills
    with TemporaryDirectory() as name:
        directory = Path(name)
        dispatch_command(["simulate", "--out", f"{directory}/scenes", "--scenes", "2", "--size", "256"])
        dispatch_command(
            ["shard", f"{directory}/scenes/images", "--chip", "32", "--shard-mb", "0.5", "--out", f"{directory}/shards"]
        )
        rows = [
            [rank_count, *run_kill_trial(directory / "shards", directory / str(rank_count), rank_count, kill_count)]
            for rank_count in (1, 2)
        ]
    print_table(["ranks", "kills", "during a save", "bit-identical"], rows)
    sys.exit(not all(row[-1] for row in rows))


if __name__ == "__main__":
    main()
