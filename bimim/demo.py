"""Simulate Sentinel-2 scenes, then shard, pretrain, fine-tune and predict."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from bimim.cli import dispatch_command
from bimim.options import parse


@dataclass(kw_only=True)
class DemoOptions:
    """Runs the main commands in sequence. The scenes are simulated, not observed."""

    out: str = "runs/demo"
    """The output directory for the scenes, the shards, the runs and the map."""
    steps: int = 300
    """The number of updates in pretraining, and again in fine-tuning."""


def main(arguments: Sequence[str]) -> None:
    options = parse(DemoOptions, arguments, "demo")
    out = options.out
    finetune_arguments = [f"--data={out}/simulated", f"--init={out}/pretrain", f"--out={out}/finetune"]
    for command in (["pretrain", *prepare_pretraining(options)], ["finetune", *finetune_arguments]):
        if dispatch_command([*command, f"--steps={options.steps}"]) is None:  # the run was stopped
            return
    if not Path(out, "unseen").exists():
        dispatch_command(["simulate", "--scenes=1", "--size=768", "--seed=1", f"--out={out}/unseen"])
    dispatch_command(["predict", f"{out}/finetune", f"{out}/unseen/images", f"--out={out}/map.tif", "--overwrite"])
    print("\nAll of these results are from simulated scenes.")
    print(f"Reports: {out}/pretrain/report.html and {out}/finetune/report.html")
    print(f"Map:     {out}/map.tif, with a quicklook in {out}/map.png")


def prepare_pretraining(options: DemoOptions | None = None) -> list[str]:
    """Simulate and shard the scenes unless they exist, and return the arguments that pretrain on them."""
    options = options or DemoOptions()
    out = Path(options.out)
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"):  # every rank calls this function
        if not (out / "shards" / "manifest.json").exists():
            if not (out / "simulated").exists():
                dispatch_command(["simulate", f"--out={out}/simulated"])
            dispatch_command(["shard", f"{out}/simulated/images", "--chip=64", f"--out={out}/shards"])
    return ["--config=nano", f"--data={out}/shards", f"--out={out}/pretrain", f"--steps={options.steps}"]
