"""Timers, peak memory and table output for all benchmarks."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter

BIMIM_EXECUTABLE = str(Path(sys.executable).with_name("bimim"))


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = perf_counter()
    function()
    return perf_counter() - start_time


def measure_command(*command: object) -> tuple[float, float]:
    """Run `command`, and return its wall time in seconds and the peak memory of its largest process in MB."""
    import psutil

    start_time, peak_kilobytes = perf_counter(), 0
    with subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        while True:
            try:
                _, errors = process.communicate(timeout=0.25)
                break
            except subprocess.TimeoutExpired:
                for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                    peak_kilobytes = max(peak_kilobytes, _read_peak_kilobytes(member.pid))
    if process.returncode:
        raise RuntimeError(f"exit status {process.returncode}\n{errors}")
    return perf_counter() - start_time, peak_kilobytes / 1e3


def _read_peak_kilobytes(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    except (OSError, IndexError):
        return 0


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{platform.machine()}, {os.cpu_count()} cores\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
