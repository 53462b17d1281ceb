"""Suggested against random labels, wrong labels and novelty on EuroSAT's frozen features, and search on masked chips.

The model on EuroSAT is a linear probe, so that it can be trained hundreds of times. All else is the commands' code.
"""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import rasterio
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score, roc_auc_score

import bimim
from benchmarks.common import print_table
from bimim.bands import PRESETS
from bimim.pretrained.loading import BUNDLED_CHECKPOINT
from bimim.probes import fit_linear_probe
from bimim.runtime.inference import InferenceRuntime
from finetune.commands.embed import build_token_tiling
from finetune.evaluation.label_audit import blend_probabilities, compute_suspicion, vote_with_neighbours
from finetune.evaluation.novelty import fit_domain
from finetune.labelling.selection import build_features, compute_margins, select_samples
from finetune.labelling.similarity import build_feature_tiling
from finetune.models.domain import FeatureDescriptor, SpectralDescriptor, pool_chips

_SEEDS, _CLASS_COUNT, _ROUND_SIZE, _RANDOM_COUNTS = range(3), 10, 20, (100, 200, 400, 800)
_AUDITED_COUNT, _WRONG_COUNT, _EXAMPLE_COUNT, _CROP_SIZE, _MIN_CELL_PIXELS = 500, 50, 3, 64, 3


class EuroSat:
    """The chips of the spatial split. `directory` keeps their features and pooled pixels between runs."""

    def __init__(self, chips: Path, lists: Path, directory: Path) -> None:
        encoder = bimim.from_pretrained(BUNDLED_CHECKPOINT)
        self.spec, feature_path, pixel_path = encoder.config.input, directory / "features.npz", directory / "pixels.npy"
        if not feature_path.exists():
            bimim.compute_embeddings(encoder, chips, out=feature_path, file_bands="eurosat")
        paths, self.features = [*map(Path, np.load(feature_path)["name"])], np.load(feature_path)["embedding"]
        if not pixel_path.exists():
            layers = [PRESETS["eurosat"].index(band) + 1 for band in encoder.bands]
            np.save(
                pixel_path,
                torch.cat([pool_chips(_read_layers(chips.joinpath(*path.parts[-2:]), layers)) for path in paths]),
            )
        self.images = torch.from_numpy(np.load(pixel_path))
        self.labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
        listed = (
            (lists / f"eurosat-spatial-{split}.txt").read_text().replace(".jpg", "").split()
            for split in ("train", "test")
        )
        self.train, self.test = (np.flatnonzero(np.isin([path.stem for path in paths], names)) for names in listed)
        descriptor = SpectralDescriptor(self.spec, None, describes_chips=True)
        descriptor.fit_whitening(self.images[self.train[::8]])
        self.descriptors = torch.cat([*map(descriptor, self.images.split(1000))]).flatten(1)


def _read_layers(path: Path, layers: list[int] | None = None) -> torch.Tensor:
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"), rasterio.open(path) as file:
        return torch.from_numpy(file.read(layers, out_dtype="float32"))[None]


def measure_learning_curve(data: EuroSat, is_random: bool, seed: int, max_count: int) -> list[float]:
    """Return the test accuracy after each round. The first round has two random labels of each class."""
    generator, accuracies = np.random.default_rng(seed), []
    members = (data.train[data.labels[data.train] == label] for label in range(_CLASS_COUNT))
    labelled = np.concatenate([generator.choice(indices, 2, replace=False) for indices in members])
    while len(labelled) <= max_count:
        probe, pool = (
            fit_linear_probe(data.features[labelled], data.labels[labelled]),
            np.setdiff1d(data.train, labelled),
        )
        accuracies.append(100 * probe.score(data.features[data.test], data.labels[data.test]))
        selected = generator.choice(len(pool), _ROUND_SIZE, replace=False)
        if not is_random:
            probabilities = probe.predict_proba(data.features[pool])
            features = build_features(probabilities, data.descriptors[pool].numpy())
            selected = select_samples(compute_margins(probabilities), features, _ROUND_SIZE, seed)
        labelled = np.append(labelled, pool[selected])
    return accuracies


def compare_suggestions(data: EuroSat) -> None:
    random, suggested = (
        np.array([measure_learning_curve(data, is_random, seed, _RANDOM_COUNTS[-1]) for seed in _SEEDS])
        for is_random in (True, False)
    )
    rows = []
    for count in _RANDOM_COUNTS:
        target, half = random[:, count // _ROUND_SIZE - 1], suggested[:, count // 2 // _ROUND_SIZE - 1]
        rounds = np.flatnonzero(suggested.mean(0) >= target.mean())
        needed = (rounds[0] + 1) * _ROUND_SIZE if len(rounds) else np.nan
        rows.append(
            [
                count,
                *(f"{values.mean():.1f} ± {values.std(ddof=1):.1f}" for values in (target, half)),
                needed,
                needed / count,
            ]
        )
    print_table(
        ["random labels", "their OA", "OA of at most half as many suggested", "suggested to reach it", "ratio"], rows
    )


def measure_audit(data: EuroSat) -> None:
    """Give some labels another class, and count them among as many first suspects."""
    fractions = []
    for generator in map(np.random.default_rng, _SEEDS):
        indices = generator.choice(data.train, _AUDITED_COUNT, replace=False)
        labels, is_wrong = data.labels[indices], generator.permutation(_AUDITED_COUNT) < _WRONG_COUNT
        labels[is_wrong] = (labels[is_wrong] + generator.integers(1, _CLASS_COUNT, _WRONG_COUNT)) % _CLASS_COUNT
        is_trained = np.arange(_AUDITED_COUNT) % 5 > 0
        probe = fit_linear_probe(data.features[indices[is_trained]], labels[is_trained])
        probabilities = probe.predict_proba(data.features[indices])
        votes = vote_with_neighbours(data.descriptors[indices], labels, indices, _CLASS_COUNT)
        scores = (
            compute_suspicion(values, labels)[0]
            for values in (probabilities, votes, blend_probabilities(probabilities, votes, labels, is_trained))
        )
        fractions.append([100 * is_wrong[np.argsort(-score)[:_WRONG_COUNT]].mean() for score in scores])
    print_table(["model alone", "neighbours alone", "both"], [np.mean(fractions, 0).tolist()])


def measure_novelty(data: EuroSat) -> None:
    """Leave each class out of training in turn."""
    methods, rows = (
        {
            "spectra": (SpectralDescriptor(data.spec, None, describes_chips=True), data.images),
            "features": (FeatureDescriptor(data.features.shape[1]), torch.from_numpy(data.features)[..., None, None]),
        },
        [],
    )
    for name, (descriptor, inputs) in methods.items():
        results = []
        for label in range(_CLASS_COUNT):
            indices, is_novel = data.train[data.labels[data.train] != label][::15], data.labels[data.test] == label
            novelty = (
                fit_domain(descriptor, inputs[indices], indices, seed=0)
                .measure_novelty(inputs[data.test])
                .numpy()
                .ravel()
            )
            marked = [100 * np.mean(novelty[selection] > 1) for selection in (is_novel, ~is_novel)]
            results.append([*marked, roc_auc_score(is_novel, novelty)])
        rows.append([name, *np.mean(results, 0)])
    print_table(["descriptor", "% of the new class marked", "% of others marked", "AUROC"], rows)


def measure_search(directory: Path) -> None:
    """Query with random labelled cells of one class, and rank the labelled cells of the other chips."""
    encoder, paths = bimim.from_pretrained(BUNDLED_CHECKPOINT), sorted(directory.glob("images/*.tif"))
    layers, crop = (
        [PRESETS["marida"].index(band) + 1 for band in encoder.bands],
        np.s_[..., 16 : 16 + _CROP_SIZE, 16 : 16 + _CROP_SIZE],
    )
    images = torch.cat([_read_layers(path, layers) for path in paths])[crop]
    images *= 10_000 if images.nanmedian() < 2 else 1
    masks = torch.cat([_read_layers(directory / "labels" / path.name) for path in paths])[crop][:, 0].long()
    tiling = build_token_tiling(encoder, InferenceRuntime(torch.device("cpu")), _CROP_SIZE)
    counts = F.avg_pool2d(
        F.one_hot(masks.masked_fill(masks > 11, 7))[..., 1:].movedim(3, 1).float(), tiling.cell_size, divisor_override=1
    )
    is_labelled = counts.amax(1) >= _MIN_CELL_PIXELS
    labels, chips = counts.argmax(1)[is_labelled].numpy(), is_labelled.nonzero()[:, 0].numpy()
    feature_tiling = build_feature_tiling(tiling, SpectralDescriptor(encoder.config.input, None, False), images[::11])
    methods = {
        "spectral angle": lambda tiles: F.avg_pool2d(tiles.nan_to_num(), tiling.cell_size),
        "cosine of tokens": tiling.function,
        "bimim search": feature_tiling.function,
    }
    rows = []
    for name, function in methods.items():
        features = F.normalize(torch.cat([*map(function, images.split(16))])).movedim(1, 3)[is_labelled].numpy()
        generator, results = np.random.default_rng(0), []
        for label in np.flatnonzero(np.bincount(labels) >= 40).repeat(10):
            examples = generator.choice(np.flatnonzero(labels == label), _EXAMPLE_COUNT, replace=False)
            is_ranked = ~np.isin(chips, chips[examples])
            scores, is_relevant = features[is_ranked] @ features[examples].mean(0), labels[is_ranked] == label
            if is_relevant.sum() >= 5:
                results.append(
                    [average_precision_score(is_relevant, scores), is_relevant[np.argsort(-scores)[:20]].mean()]
                )
        rows.append([name, *100 * np.mean(results, 0)])
    print_table(["method", "average precision", "% correct of the first 20"], rows)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--eurosat", type=Path, nargs=3, metavar=("CHIPS", "SPLIT_LISTS", "WORK_DIRECTORY"))
    parser.add_argument("--marida", type=Path, help="Crops of 96 px, in images/ and labels/.")
    arguments = parser.parse_args()
    if arguments.eurosat:
        data = EuroSat(*arguments.eurosat)
        for measure in (compare_suggestions, measure_audit, measure_novelty):
            measure(data)
    if arguments.marida:
        measure_search(arguments.marida)


if __name__ == "__main__":
    main()
