"""Serialisable descriptions of a native encoder: a timm network that keeps its own stem and input channels."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from bimim.models.config import EncoderConfig, InputSpec

NATIVE_EMBEDDING: Literal["native"] = "native"


@dataclass(frozen=True, kw_only=True)
class NetworkInput:
    """The input that a network was pretrained on. Its channel i is `(value - offset[i]) / divisor[i]`."""

    spec: InputSpec  # of the pretraining data, with one band for each channel
    offset: list[float]
    divisor: list[float]
    is_quantized: bool = False  # the channels are clipped to [0, 1] and rounded down to 8 bits


@dataclass(frozen=True)
class ChannelSource:
    """A channel's value is `gain * band + shift`, in the units of the pretraining data. Without a band, its mean."""

    band: str | None
    gain: float = 1.0
    shift: float = 0.0


@dataclass(frozen=True, kw_only=True)
class NetworkArchitecture:
    """The arguments of `timm.create_model`, and the changes to its result."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    fixed_size: int | None = None  # the only input size that the network accepts
    norm_epsilon: float | None = None  # of every LayerNorm
    stem_padding: int = 0
    group_sizes: list[int] = field(default_factory=list)  # runs of channels that each have their own stem and tokens


@dataclass(frozen=True, kw_only=True)
class NativeConfig:
    """The architecture and input of a native encoder, as stored in config.json."""

    name: str
    input: InputSpec
    embedding: Literal["native"] = NATIVE_EMBEDDING
    image_size: int
    patch_size: int  # the stride of the finest feature map that heads use
    stride: int  # of the coarsest
    width: int  # the channel count of the finest
    class_token: bool = False
    has_tokens: bool = False  # `forward_features` returns a sequence, not a map
    licence: str | None = None  # of the pretrained weights
    architecture: NetworkArchitecture
    network_input: NetworkInput
    sources: list[ChannelSource]
    normalization: ClassVar[str] = NATIVE_EMBEDDING  # that of the pretrained weights

    def has_size(self, name: str) -> bool:
        """A native encoder has none of `MODEL_SIZES`."""
        return False

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        network_input = content["network_input"]
        return replace(
            cls(**content),
            input=InputSpec(**content["input"]),
            architecture=NetworkArchitecture(**content["architecture"]),
            network_input=replace(NetworkInput(**network_input), spec=InputSpec(**network_input["spec"])),
            sources=[ChannelSource(**source) for source in content["sources"]],
        )


def parse_encoder_config(content: dict[str, Any]) -> EncoderConfig | NativeConfig:
    """Return the configuration for `settings.encoder` of a config.json."""
    return (NativeConfig if content.get("embedding") == NATIVE_EMBEDDING else EncoderConfig).from_dict(content)
