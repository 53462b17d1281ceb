"""Registers the encoders with timm as `bimim_<name>`. It runs as soon as both packages are imported."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from bimim.bands import DEFAULT_BANDS, BandList, list_presets, parse_bands
from bimim.errors import require
from bimim.models.config import MODEL_SIZES


def register_models(timm: ModuleType) -> None:
    for name in MODEL_SIZES:
        timm.models.register_model(_create_factory(name, has_pyramid=False))
        if name.startswith("vit"):
            timm.models.register_model(_create_factory(name, has_pyramid=True))


def _create_factory(name: str, has_pyramid: bool) -> Callable[..., Any]:
    def create_timm_model(
        pretrained: bool = False, init: str | None = None, bands: BandList | None = None, **options: Any
    ) -> Any:
        from timm.models import build_model_with_cfg

        from bimim.models.encoders import build_encoder, create_model
        from bimim.models.pyramid import PyramidEncoder
        from bimim.pretrained.loading import BUNDLED_CHECKPOINT, from_pretrained

        if pretrained and not init:
            require(name == "vit_tiny", "Only bimim_vit_tiny has pretrained weights. Name your own with init=.")
            init = BUNDLED_CHECKPOINT
        source = from_pretrained(init, bands).encoder if init else None
        band_names = source.bands if source else parse_bands(bands or DEFAULT_BANDS)
        band_count, channel_count = len(band_names), options.pop("in_chans", None)
        require(
            channel_count in (None, band_count),
            f"in_chans is {channel_count}, but the model has {band_count} bands. A count does not identify the bands: "
            f"pass bands=, such as {list_presets(channel_count or 0) or ['B02', 'B03', 'B04']}.",
        )

        def build_model(in_chans: int | None = None, num_classes: int = 0, **timm_options: Any) -> Any:
            if source is None:
                encoder = create_model(name, band_names, **timm_options)
            else:
                require(source.config.has_size(name), f"init= is a {source.config.name}, but {name} was requested.")
                encoder = build_encoder(source.config, **timm_options)
                encoder.load_state_dict(source.state_dict())
            encoder.reset_classifier(num_classes)
            return PyramidEncoder(encoder) if has_pyramid else encoder

        # The encoders normalise internally, so timm's transforms must leave the values unchanged.
        data_config = {"num_classes": 0, "mean": (0.0,) * band_count, "std": (1.0,) * band_count}
        input_size = (band_count, *[MODEL_SIZES[name].get("image_size", 96)] * 2)
        options["pretrained_cfg"] = data_config | {"input_size": input_size}
        feature_config = {"out_indices": options.pop("out_indices", 4), "feature_cls": "getter"}
        return build_model_with_cfg(build_model, model_name, pretrained=False, feature_cfg=feature_config, **options)

    create_timm_model.__name__ = model_name = f"bimim_{name}{'_pyramid' * has_pyramid}"
    return create_timm_model
