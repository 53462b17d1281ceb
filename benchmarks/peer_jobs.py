"""Each command's job with other toolkits, following their documentation. Models have the size of `vit_nano`.

`python -m benchmarks.peer_jobs JOB PATH...` runs one. Each imports only what it uses, since start-up is timed too.
"""

import os
import sys
from multiprocessing import Pool
from pathlib import Path
from typing import Any

BANDS = ["B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B11", "B12"]
CLASS_COUNT, IMAGE_SIZE, TILE_CHIP_SIZE, CORE_COUNT = 4, 64, 128, os.cpu_count() or 1


def _uses_bfloat16_training() -> bool:
    """Return whether BIMIM trains in bfloat16 on this CPU. Both sides predict in float32."""
    import torch

    from bimim.runtime.precision import uses_bfloat16

    return uses_bfloat16("auto", torch.device("cpu"))


def read_raster(path: object) -> Any:
    import rasterio

    with rasterio.open(path) as file:
        return file.read()


def index_chips(directory: str) -> None:
    from torchgeo.datasets import RasterDataset

    print(RasterDataset(directory))


def _write_shard(paths: list[Path], output_path: str) -> Any:
    import numpy as np
    from webdataset.writer import TarWriter

    sums = np.zeros((2, len(BANDS)))
    with TarWriter(output_path) as shard:
        for index, path in enumerate(paths):
            pixels = read_raster(path)
            sums += [pixels.mean((1, 2)), np.square(pixels, dtype=float).mean((1, 2))]
            shard.write({"__key__": str(index), "npy": pixels, "json": {"source": str(path)}})
    return sums


def pack_chips(directory: str, output_path: str) -> None:
    """Write shards and band statistics on all cores, without shuffling or checksums."""
    paths = sorted(Path(directory).rglob("*.tif"))
    with Pool(CORE_COUNT) as pool:
        print(
            sum(
                pool.starmap(
                    _write_shard,
                    [
                        (paths[worker_index::CORE_COUNT], f"{output_path}-{worker_index}.tar")
                        for worker_index in range(CORE_COUNT)
                    ],
                )
            )
        )


def read_tile(tile: str) -> None:
    from torch.utils.data import DataLoader
    from torchgeo.datasets import Sentinel2, stack_samples
    from torchgeo.samplers import GridGeoSampler

    dataset = Sentinel2(tile, bands=BANDS, res=10)
    sampler = GridGeoSampler(dataset, size=TILE_CHIP_SIZE, stride=TILE_CHIP_SIZE)
    for batch in DataLoader(dataset, 64, sampler=sampler, num_workers=CORE_COUNT, collate_fn=stack_samples):
        assert batch["image"].shape[1:] == (len(BANDS), TILE_CHIP_SIZE, TILE_CHIP_SIZE)


def pretrain_encoder(shards: str, step_count: str) -> None:
    import torch
    import webdataset
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    encoder = {"hidden_size": 96, "num_hidden_layers": 4, "num_attention_heads": 3, "intermediate_size": 384}
    decoder = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    sizes = encoder | {f"decoder_{name}": value for name, value in decoder.items()}
    model = ViTMAEForPreTraining(ViTMAEConfig(image_size=IMAGE_SIZE, patch_size=8, num_channels=len(BANDS), **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    chips = webdataset.WebDataset([*map(str, Path(shards).glob("*.tar"))], resampled=True, shardshuffle=False)
    batches = chips.shuffle(1000).decode().to_tuple("npy").batched(128)
    for _, (batch,) in zip(range(int(step_count)), batches, strict=False):
        with torch.autocast("cpu", enabled=_uses_bfloat16_training()):
            loss = model(torch.from_numpy(batch.astype("float32")) / 3000).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _build_vit() -> Any:
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(IMAGE_SIZE, 8, len(BANDS), CLASS_COUNT, embed_dim=96, depth=4, num_heads=3)


def _build_chip_loader(directory: str, batch_size: int, shuffle: bool = False) -> Any:
    from torch.utils.data import DataLoader
    from torchgeo.datasets import NonGeoClassificationDataset

    dataset = NonGeoClassificationDataset(directory, loader=lambda path: read_raster(path).transpose(1, 2, 0) / 3000)
    return DataLoader(dataset, batch_size, shuffle, num_workers=CORE_COUNT)


def _fit_and_test(task: Any, batches: Any, step_count: str, test_batches: Any) -> None:
    import torch
    from lightning import Trainer

    task.configure_optimizers = lambda: torch.optim.AdamW(task.parameters(), fused=True)
    trainer_options: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    Trainer(
        max_steps=int(step_count), precision="bf16-mixed" if _uses_bfloat16_training() else 32, **trainer_options
    ).fit(task, batches)
    Trainer(**trainer_options).test(task, test_batches)


def _build_test_loader(batches: Any) -> Any:
    from torch.utils.data import DataLoader, Subset

    return DataLoader(Subset(batches.dataset, range(0, len(batches.dataset), 5)), 64, num_workers=CORE_COUNT)


def train_classifier(directory: str, step_count: str) -> None:
    from torchgeo.trainers import ClassificationTask

    task, batches = (
        ClassificationTask("test_resnet", num_classes=CLASS_COUNT),
        _build_chip_loader(directory, 16, shuffle=True),
    )
    task.model = _build_vit()
    _fit_and_test(task, batches, step_count, _build_test_loader(batches))


class _SegmentationDataset:
    def __init__(self, directory: str, codes: list[int]) -> None:
        self.paths, self.codes = sorted(Path(directory).glob("images/*.tif")), codes

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        import numpy as np

        path = self.paths[index]
        mask = np.searchsorted(self.codes, read_raster(path.parents[1] / "labels" / path.name)[0])
        return {"image": read_raster(path).astype("float32"), "mask": mask}


def train_segmenter(directory: str, step_count: str, model: str) -> None:
    """Train the BIMIM segmenter saved in `model` with TorchGeo's trainer."""
    from torch.utils.data import DataLoader
    from torchgeo.trainers import SemanticSegmentationTask

    import bimim

    network = bimim.from_pretrained(model).train()
    task = SemanticSegmentationTask("fcn", num_classes=len(network.config.codes))
    task.model, batches = (
        network,
        DataLoader(_SegmentationDataset(directory, network.config.codes), 16, True, num_workers=CORE_COUNT),
    )
    _fit_and_test(task, batches, step_count, _build_test_loader(batches))


def embed_chips(directory: str) -> tuple[Any, Any]:
    import torch

    model = _build_vit().eval()
    with torch.no_grad():
        rows = [
            (model.forward_features(batch["image"]).mean(1), batch["label"])
            for batch in _build_chip_loader(directory, 64)
        ]
    features, labels = (torch.cat(column).numpy() for column in zip(*rows, strict=True))
    return features, labels


def run_inference(image_count: str) -> None:
    import torch

    model, images = _build_vit().eval(), torch.rand(50, len(BANDS), IMAGE_SIZE, IMAGE_SIZE)
    with torch.no_grad():
        for _ in range(int(image_count) // 50):
            model(images)


def probe_encoder(directory: str) -> None:
    from sklearn.linear_model import LogisticRegression

    features, labels = embed_chips(directory)
    step = len(labels) // (10 * CLASS_COUNT)
    print(LogisticRegression().fit(features[::step], labels[::step]).score(features, labels))


def export_onnx(model_directory: str, output_path: str) -> None:
    import torch

    import bimim

    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(
        bimim.from_pretrained(model_directory),
        (torch.zeros(2, len(BANDS), IMAGE_SIZE, IMAGE_SIZE),),
        output_path,
        dynamic_shapes=dynamic_shapes,
    )


def map_tile(model_directory: str, tile: str, output_path: str) -> None:
    import numpy as np
    import rasterio
    import torch
    from terratorch.tasks.tiled_inference import tiled_inference

    import bimim

    model = bimim.from_pretrained(model_directory)
    with rasterio.open(next(Path(tile).rglob("*_B02_*"))) as file:
        profile, shape = file.profile, file.shape
    image = np.empty((1, len(model.bands), *shape), np.float32)
    for band, values in zip(model.bands, image[0], strict=True):
        with rasterio.open(next(Path(tile).rglob(f"*_{band}_*"))) as file:
            values[:] = file.read(1, out_shape=shape)
    size = model.config.image_size
    with torch.no_grad():
        logits = tiled_inference(
            model,
            torch.from_numpy(image),
            crop=size,
            stride=size * 3 // 4,
            delta=0,
            padding=False,
        )
    codes = np.array(model.config.codes, np.uint8)[logits[0].argmax(0)]
    with rasterio.open(
        output_path, "w", "COG", *shape[::-1], 1, profile["crs"], profile["transform"], "uint8", compress="deflate"
    ) as file:
        file.write(codes, 1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
