"""Reads imagery in any provider's layout as named, calibrated bands on one grid.

`discovery` turns paths into a `Source` for each scene: through `file_discovery`, `catalogues` and `stac_search`.
`in_memory` does so for arrays. `area_selection` limits sources to an `area`. `scene` opens one: `layers` names its
bands, `stored` reads them through `raster`, and `radiometry` calibrates them. `schema` checks that the scenes of a
collection agree, and opens any source. `dated_sources` joins the dates of a footprint, and `dated_scene` reads them.
`mosaic_sources` and `mosaic_scene` do the same for the scenes of a mosaic.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class instance_property(Generic[Value]):
    """`cached_property` without the lock by which Python 3.11 serialises threads that read different scenes."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self.compute.__name__] = self.compute(instance)
        return value
