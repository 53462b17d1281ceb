"""Band transfer records the input specification of the new dataset."""

from dataclasses import replace

import bimim
from bimim.pretrained.band_transfer import transfer_bands


def test_transfer_takes_the_levels_and_pixel_sizes_of_the_data():
    encoder = bimim.create_model("vit_nano")
    spec = replace(encoder.config.input, levels=["L2A"], pixel_size=20.0, pixel_sizes=[[10.0, 20.0]])
    transferred = transfer_bands(encoder, spec.bands, spec)
    assert transferred.config.input == spec
    assert transfer_bands(transferred, ["B04", "B03"]).config.input == spec.select_bands(["B04", "B03"])
