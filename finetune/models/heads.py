"""The dense head: UperNet, and a pixel branch that adds each pixel's spectrum and neighbourhood."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bimim.bands import group_by_source
from bimim.models.config import InputSpec

_POOL_SIZES = (1, 2, 3, 6)
_CELL_SIZE, _MEAN_WINDOWS, _TEXTURE_WINDOWS = 4, (1, 3, 9), (1, 5)  # a cell in pixels, and the windows in cells
_TEXTURE_OFFSET, _TYPICAL_TEXTURE = 0.01, 0.08  # of the summed absolute gradients of logarithms
_NEIGHBOURHOOD_PENALTY = 10  # relative to the context's; with less, polygons without edges teach maps to blur them


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    # GroupNorm, since batch norm fails on the 1 x 1 pool of one image and differs between ranks.
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(max(out_channels // 8, 1), out_channels), nn.ReLU(inplace=True))


def resize_like(features: Tensor, reference: Tensor) -> Tensor:
    return F.interpolate(features, reference.shape[2:], mode="bilinear", align_corners=False)


def gather_sampled_pixels(images: Tensor, rows_columns: Tensor | None) -> Tensor:
    """Return `images` (B, C, H, W) at the sampled `rows_columns` (B, 2, n) as (B, C, n, n), or unchanged for None."""
    if rows_columns is None:
        return images
    indices = (rows_columns[:, 0, :, None] * images.shape[3] + rows_columns[:, 1, None]).flatten(1)
    pixels = images.flatten(2).gather(2, indices[:, None].expand(-1, images.shape[1], -1))
    return pixels.unflatten(2, (rows_columns.shape[2], -1))


class UperNet(nn.Module):
    """Pyramid pooling on the coarsest level, a top-down path, and a fusion of all levels at the finest resolution."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.pools = nn.ModuleList(_build_conv_block(channels[-1], width, 1) for _ in _POOL_SIZES)
        self.bottleneck = _build_conv_block(channels[-1] + len(_POOL_SIZES) * width, width, 3)
        self.laterals = nn.ModuleList(_build_conv_block(channel_count, width, 1) for channel_count in channels[:-1])
        self.smooth = nn.ModuleList(_build_conv_block(width, width, 3) for _ in channels[:-1])
        self.fuse = _build_conv_block(len(channels) * width, width, 3)

    def forward(self, levels: list[Tensor]) -> Tensor:
        coarsest, pools = levels[-1], zip(self.pools, _POOL_SIZES, strict=True)
        pooled = [resize_like(pool(F.adaptive_avg_pool2d(coarsest, size)), coarsest) for pool, size in pools]
        top_down = self.bottleneck(torch.cat([coarsest, *pooled], 1))
        outputs = [top_down]
        for level, lateral, smooth in reversed(list(zip(levels, self.laterals, self.smooth, strict=False))):
            top_down = lateral(level) + resize_like(top_down, level)
            outputs.append(smooth(top_down))
        return self.fuse(torch.cat([*(resize_like(output, top_down) for output in outputs[:-1]), outputs[-1]], 1))


class SpectralWhitening(nn.Module):
    """Maps raw values to whitened logarithms, in which band ratios are linear and no value is clipped."""

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        band_count, self.source_indices = len(spec.bands), group_by_source(spec.bands)
        self.log_scale = nn.Buffer(torch.tensor([std or 1.0 for std in spec.std]) / 10, persistent=False)
        self.centre, self.whitening = nn.Buffer(torch.zeros(band_count)), nn.Buffer(torch.eye(band_count))

    def fit_whitening(self, pixels: Tensor) -> None:
        """Fit `centre` and `whitening` to the training `pixels` (N, C)."""
        logarithms = self.compute_logarithms(pixels.T).T.double()
        self.centre.copy_(logarithms.nanmean(0).nan_to_num())
        centred = (logarithms - self.centre).nan_to_num()
        for indices in map(torch.tensor, self.source_indices):  # separately, so that one source can be missing
            variances, axes = torch.linalg.eigh(centred[:, indices].T @ centred[:, indices] / len(logarithms))
            # The regularisation limits the gain of the axes that contain only noise.
            scales = (variances + 1e-3 * variances.max() + 1e-8).rsqrt()
            self.whitening[indices[:, None], indices] = (axes * scales @ axes.T).float()

    def forward(self, pixels: Tensor) -> Tensor:
        """Whiten `pixels` (B, C, N). Nodata becomes 0."""
        return self.whiten_logarithms(self.compute_logarithms(pixels))

    def whiten_logarithms(self, logarithms: Tensor) -> Tensor:
        centred = (logarithms - self.centre[:, None]).nan_to_num_(0, 0, 0)
        with torch.autocast(centred.device.type, enabled=False):  # whitening would amplify bfloat16's rounding error
            return torch.bmm(self.whitening.T.expand(centred.shape[0], -1, -1), centred)

    def compute_logarithms(self, pixels: Tensor) -> Tensor:
        # With AVX-512, torch's log1p takes seven times as long.
        return ((pixels / self.log_scale[:, None]).abs() + 1).log() * pixels.sign()


def _average_windows(values: Tensor, windows: tuple[int, ...]) -> list[Tensor]:
    """Return the mean of the finite `values` (B, C, H, W) in each size of window around each cell, or else NaN."""
    totals = torch.cat([values.nan_to_num(0, 0, 0), values.isfinite().float()], 1)
    totals = F.avg_pool2d(totals.contiguous(memory_format=torch.channels_last), _CELL_SIZE, ceil_mode=True)
    return [torch.div(*F.avg_pool2d(totals, window, 1, window // 2).chunk(2, 1)) for window in windows]


class Neighbourhood(nn.Module):
    """A linear layer on each pixel's contrast with the mean spectra of 4, 12 and 36 px, and on each band's texture.

    A contrast is linear in both spectra, so everything but the pixel's own term is computed at stride 4.
    """

    def __init__(self, band_count: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(band_count * len(_MEAN_WINDOWS + _TEXTURE_WINDOWS), width, 1, bias=False)

    def forward(
        self, raw: Tensor, whitening: SpectralWhitening, spectra: Tensor, rows_columns: Tensor | None
    ) -> Tensor:
        """Return (B, width, N) for the N pixels of `raw` at `rows_columns`, whose whitened `spectra` are (B, C, N)."""
        logarithms = whitening.compute_logarithms(raw.float().flatten(2)).view_as(raw)
        corner = logarithms[..., :-1, :-1]
        gradients = (logarithms[..., 1:, :-1] - corner).abs() + (logarithms[..., :-1, 1:] - corner).abs()
        means = _average_windows(logarithms, _MEAN_WINDOWS)
        textures = torch.cat(_average_windows(F.pad(gradients, (0, 1, 0, 1), value=torch.nan), _TEXTURE_WINDOWS), 1)
        features = [-whitening.whiten_logarithms(mean.flatten(2)).view_as(mean) for mean in means]
        features.append(((textures + _TEXTURE_OFFSET) / _TYPICAL_TEXTURE).log().nan_to_num(0))
        surroundings = _interpolate_pixels(self.projection(torch.cat(features, 1)).contiguous(), raw, rows_columns)
        weights = self.projection.weight.flatten(1).unflatten(1, (-1, raw.shape[1]))
        return _apply_linear(weights[:, : len(_MEAN_WINDOWS)].sum(1), spectra, surroundings)


class PixelBranch(nn.Module):
    """Combines the context at stride 4 with each pixel's spectrum, which resolves small objects and edges."""

    def __init__(
        self, spec: InputSpec, context_width: int, width: int, output_count: int, has_neighbourhood: bool = False
    ) -> None:
        super().__init__()
        self.spectra = SpectralWhitening(spec)
        self.context, self.pixel = nn.Conv2d(context_width, width, 1), nn.Linear(len(spec.bands), width)
        # "1" and "3" are state-dict keys of saved models.
        self.classify: Any = nn.ModuleDict({"1": nn.Linear(width, width), "3": nn.Linear(width, output_count)})
        self.neighbourhood = Neighbourhood(len(spec.bands), width) if has_neighbourhood else None

    def forward(
        self, features: Tensor, raw: Tensor, rows_columns: Tensor | None = None, uses_context: tuple[bool, ...] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """Return the outputs at every pixel of `raw` or at `rows_columns` (B, 2, n), and the neighbourhood's term.

        Every tensor has the layout (B, channels, pixels): with so few channels, channels-last kernels are slow.
        """
        context = self.context(features).contiguous() + self.pixel.bias[:, None, None]
        pixels, term = gather_sampled_pixels(raw, rows_columns), None
        spectra = self.spectra(pixels.float().flatten(2))
        hidden = _apply_linear(self.pixel.weight, spectra, _interpolate_pixels(context, raw, rows_columns))
        if self.neighbourhood:
            term = self.neighbourhood(raw, self.spectra, spectra, rows_columns)
            if not all(uses_context):  # stacked, since a tensor of `uses_context` would be a copy to the device
                term = term * torch.stack([term.new_full((1, 1), float(is_used)) for is_used in uses_context])
            hidden = hidden + term
        for layer in self.classify.values():
            hidden = _apply_linear(layer.weight, hidden.relu_(), layer.bias[:, None])
        return hidden.unflatten(2, pixels.shape[2:]), term

    def compute_context_penalty(self, features: Tensor, neighbourhood_term: Tensor | None) -> Tensor:
        """Return the mean squares of the terms that the context `features` and the neighbourhood add to the pixels."""
        penalty = F.conv2d(features, self.context.weight).float().square().mean()
        if neighbourhood_term is None:
            return penalty
        return penalty + _NEIGHBOURHOOD_PENALTY * neighbourhood_term.float().square().mean()


def _interpolate_pixels(features: Tensor, raw: Tensor, rows_columns: Tensor | None) -> Tensor:
    """Interpolate `features` (B, D, h, w) to (B, D, N), at every pixel of `raw` or at the sampled `rows_columns`."""
    y_matrix, x_matrix = (
        F.interpolate(torch.eye(features.shape[axis], device=raw.device)[None], raw.shape[axis], mode="linear")[0].T
        for axis in (2, 3)
    )
    if rows_columns is None:
        return (y_matrix @ (features @ x_matrix.T)).flatten(2)
    columns = (features.flatten(1, 2) @ x_matrix[rows_columns[:, 1]].mT).unflatten(1, features.shape[1:3])
    return (y_matrix[rows_columns[:, :1]] @ columns).flatten(2)


def _apply_linear(weight: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias, weight.expand(values.shape[0], -1, -1), values)
