"""The task-specific networks by name, and their options."""

from dataclasses import dataclass, field

from bimim.errors import require
from finetune.models.networks.asyffnet import AsyFfNet, AsyFfNetOptions
from finetune.models.networks.base import Network
from finetune.models.networks.camft import Camft, CamftOptions
from finetune.models.networks.dfinet import DfiNet, DfiNetOptions
from finetune.models.networks.fusatnet import FusAtNet, FusAtNetOptions
from finetune.models.networks.fusion_hct import FusionHct, FusionHctOptions
from finetune.models.networks.neighbours import Neighbours, NeighboursOptions
from finetune.models.networks.spectra import SpectraOptions
from finetune.models.networks.spectralformer import SpectralFormer, SpectralFormerOptions
from finetune.models.networks.wavelet import WaveletNet, WaveletOptions
from finetune.models.networks.wpanet import WpaNet, WpaNetOptions

NETWORKS: dict[str, type[Network]] = {
    "neighbours": Neighbours,
    "spectralformer": SpectralFormer,
    "camft": Camft,
    "wavelet": WaveletNet,
    "wpanet": WpaNet,
    "fusatnet": FusAtNet,
    "fusion_hct": FusionHct,
    "asyffnet": AsyFfNet,
    "dfinet": DfiNet,
}


@dataclass(kw_only=True)
class NetworkOptions:
    """Each network's options are under its name."""

    network: str | None = None
    """A task-specific network in place of a BIMIM encoder: the name of one of the option groups below."""
    spectra: SpectraOptions = field(default_factory=SpectraOptions)
    neighbours: NeighboursOptions = field(default_factory=NeighboursOptions)
    spectralformer: SpectralFormerOptions = field(default_factory=SpectralFormerOptions)
    camft: CamftOptions = field(default_factory=CamftOptions)
    wavelet: WaveletOptions = field(default_factory=WaveletOptions)
    wpanet: WpaNetOptions = field(default_factory=WpaNetOptions)
    fusatnet: FusAtNetOptions = field(default_factory=FusAtNetOptions)
    fusion_hct: FusionHctOptions = field(default_factory=FusionHctOptions)
    asyffnet: AsyFfNetOptions = field(default_factory=AsyFfNetOptions)
    dfinet: DfiNetOptions = field(default_factory=DfiNetOptions)

    def __post_init__(self) -> None:
        require(self.network in (None, *NETWORKS), f"--network {self.network} is not one of {', '.join(NETWORKS)}.")
