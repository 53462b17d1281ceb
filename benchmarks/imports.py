"""Linear probes of pretrained timm models and of their imports, on the same EuroSAT chips and label draws."""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import timm
import torch

from benchmarks.common import print_table
from bimim.bands import DEFAULT_BANDS, REFLECTANCE
from bimim.models.config import InputSpec
from bimim.pretrained.importers import import_timm
from bimim.pretrained.options import ModelOptions
from bimim.probes import fit_linear_probe
from shards import read_image
from shards.transforms import resize_images

VIT, SWIN = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "swin_tiny_patch4_window7_224.ms_in1k"
IMAGE_SIZE, SHOTS, DRAW_COUNT = 96, 10, 20
RGB_SATURATION_VALUE = 2750  # the value that EuroSAT's RGB images map to 255


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("eurosat", type=Path, help="Class directories of all-bands chips.")
    paths = sorted(parser.parse_args().eurosat.glob("*/*.tif"))
    chips = torch.from_numpy(np.stack([read_image(path, file_bands="eurosat", bands="s2-10").values for path in paths]))
    labels = np.array([path.parent.name for path in paths])
    spec = InputSpec(
        bands=DEFAULT_BANDS,
        units=[REFLECTANCE] * 10,
        mean=chips.mean((0, 2, 3)).tolist(),
        std=chips.std((0, 2, 3)).tolist(),
    )
    rows = []
    with torch.no_grad():
        for name, size_options in (
            (VIT, {"img_size": IMAGE_SIZE, "patch_size": 8}),
            (SWIN, {"strict_img_size": False}),
        ):
            source = timm.create_model(name, pretrained=True, num_classes=0, **size_options).eval()
            imported = import_timm(f"timm:{name}", spec, ModelOptions(), IMAGE_SIZE).eval()
            mean, std = (torch.tensor(source.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
            source_features, imported_features = [], []
            for batch in resize_images(chips, IMAGE_SIZE).split(32):
                tokens = source.forward_features(
                    ((batch[:, [2, 1, 0]] / RGB_SATURATION_VALUE).clamp(0, 1) - mean) / std
                ).flatten(1, -2)
                source_features.append(
                    torch.cat([tokens[:, 1:].mean(1), tokens[:, 0]], 1) if name == VIT else tokens.mean(1)
                )
                imported_features.append(imported.compute_pooled_features(batch))
            rows.append(
                [
                    name,
                    *(
                        format_probe_accuracy(torch.cat(features).numpy(), labels)
                        for features in (source_features, imported_features)
                    ),
                ]
            )
    print_table(["model", "source OA", "import OA"], rows)


def format_probe_accuracy(features: np.ndarray, labels: np.ndarray) -> str:
    accuracies = []
    for generator in map(np.random.default_rng, range(DRAW_COUNT)):
        train_indices = np.concatenate(
            [generator.permutation(np.flatnonzero(labels == name))[:SHOTS] for name in np.unique(labels)]
        )
        test_indices = np.setdiff1d(np.arange(len(labels)), train_indices)
        accuracies.append(
            100
            * fit_linear_probe(features[train_indices], labels[train_indices]).score(
                features[test_indices], labels[test_indices]
            )
        )
    return f"{np.mean(accuracies):.1f} ± {np.std(accuracies, ddof=1):.1f}"


if __name__ == "__main__":
    main()
