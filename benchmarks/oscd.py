"""Change detection on OSCD: compare settings on held-out training cities, or evaluate on the ten test cities.

python -m benchmarks.oscd search OSCD --out runs/search [--jobs 14] [--flags="--steps 2000"] [--settings=...]
python -m benchmarks.oscd test OSCD --out runs/test [--jobs 3] [--seeds 0 1 2] [--flags="$(cat runs/search/best.txt)"]

--flags are options of `bimim finetune` for every run, and each --settings adds to them.
"""

import argparse
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import print_table
from shards.tables import write_table

FOLD_COUNT, METRIC_NAMES = 2, ("change_f1", "change_precision", "change_recall")
DEFAULT_SETTINGS = (
    "",
    "--head.gated false",
    "--head.levels 1",
    "--head.levels 4",
    "--head.width 32",
    "--augment.gain 0",
    "--augment.gain 0.25 --augment.drop-bands 0.1",
    "--loss.class-weights 0.5",
    "--balance 1 --loss.class-weights 0.15",
    "--loss.dice 0.5",
    "--optimizer.lr 3e-5 --optimizer.gain-lr 1e-3",
    "--steps 500",
)


def run_finetuning(arguments: argparse.Namespace, name: str, flags: str, *options: object) -> dict[str, Any]:
    """Run one fine-tuning process, and return its metrics."""
    directory = arguments.out / name
    command = [sys.executable, "-m", "finetune.main", "--data", arguments.data, "--out", directory, *options]
    command += shlex.split(f"{arguments.flags} {flags}")
    process = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(f"{name} has the exit status {process.returncode}\n{process.stderr}")
    metrics = json.loads((directory / "metrics.json").read_text())
    print(f"{name} [{flags}]: F1 {metrics['change_f1']:.1f}", flush=True)
    return metrics


def search_settings(arguments: argparse.Namespace, executor: ThreadPoolExecutor) -> None:
    """Cross-validate on the training cities, and write the flags with the highest mean F1 to best.txt."""
    cities = sorted(path.name for path in arguments.data.glob("*Train Labels/*") if path.is_dir())
    split_paths = [arguments.out / f"fold-{fold}.csv" for fold in range(FOLD_COUNT)]
    for fold, path in enumerate(split_paths):
        splits = ([city, "val" if city in cities[fold::FOLD_COUNT] else "train"] for city in cities)
        write_table(path, ["name", "split"], splits)
    settings, rows = arguments.settings or DEFAULT_SETTINGS, []
    futures = [
        [
            executor.submit(run_finetuning, arguments, f"{index}-{path.stem}", flags, "--split", path)
            for path in split_paths
        ]
        for index, flags in enumerate(settings)
    ]
    for flags, fold_futures in zip(settings, futures, strict=True):
        scores = [[future.result()[name] for name in METRIC_NAMES] for future in fold_futures]
        rows.append([flags, *np.mean(scores, 0).tolist()])
    print_table(["Settings", "F1", "Precision", "Recall"], rows)
    (arguments.out / "best.txt").write_text(f"{arguments.flags} {max(rows, key=lambda row: row[1])[0]}")


def measure_test_cities(arguments: argparse.Namespace, executor: ThreadPoolExecutor) -> None:
    runs = executor.map(lambda seed: run_finetuning(arguments, f"seed-{seed}", "", "--seed", seed), arguments.seeds)
    rows = [
        [seed, *(metrics[name] for name in METRIC_NAMES)]
        + [metrics["floors"][name]["change_f1"] for name in ("change_vector", "pair_forest")]
        for seed, metrics in zip(arguments.seeds, runs, strict=True)
    ]
    rows.append(["Mean", *np.mean(rows, 0)[1:].tolist()])
    print_table(["Seed", "F1", "Precision", "Recall", "Change vector", "Forest"], rows)


def main() -> None:
    benchmarks = {"search": search_settings, "test": measure_test_cities}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--flags", default="")
    parser.add_argument("--settings", action="append")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as executor:
        benchmarks[arguments.benchmark](arguments, executor)


if __name__ == "__main__":
    main()
