"""The PyTorch twin of `models/super_resolution/compact.py`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dem_jax.interop.twins.layers import concatenate_channels
from dem_jax.interop.twins.terrain import FeedbackBlock


class _TerrainFeatures(NamedTuple):
    """The fixed features, NCHW, which `models/super_resolution/terrain_features.py` documents."""

    features: Tensor
    spectrum: Tensor
    valid: Tensor
    plane: Tensor  # the fitted plane at each sub-pixel, relative to the cell's height
    amplitude: Tensor
    roughness: Tensor


def _sum_windows(x: Tensor, radius: int) -> Tensor:
    side = 2 * radius + 1
    return F.avg_pool2d(F.avg_pool2d(x, (side, 1), 1, (radius, 0)), (1, side), 1, (0, radius)) * side**2


def _compute_spectrum(band_energy: Tensor, radius: int) -> Tensor:
    energy, uniformity, quantization, total_confidence = _sum_windows(band_energy, radius).split([22, 1, 1, 1], 1)
    log_energy = ((energy + 0.1) / (total_confidence + 1)).log()
    mean_log_energy = log_energy.mean(1, keepdim=True)
    return concatenate_channels(
        [
            (log_energy - mean_log_energy) / 2,
            mean_log_energy / 2 + 1,
            10 * uniformity / (total_confidence + 1) - 9,
            quantization / (total_confidence + 1),
            total_confidence.sqrt() / (2 * radius + 1),
        ]
    )


class Compact(nn.Module):
    """Maps coarse heights [B,1,H,W] to fine ones [1,B,outputs,H*scale,W*scale]. NaN marks voids in both."""

    window_offsets: Tensor
    band_filters: Tensor
    subpixel_offsets: Tensor

    def __init__(
        self, features: int, units: int, body: str, steps: int, context: int, scale: int, judges: int, steered: bool,
        told: bool, outputs: int, **_: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        self.steps = steps
        self.context = context
        self.scale = scale
        self.outputs = outputs
        self.steered = steered
        self.block_count = units // 2 if body == "residual" else 0
        self.activation = F.hardswish if steered else F.relu

        self.embed = nn.Conv2d(30, features, 1)
        self.head = nn.Conv2d(features, scale**2, 1)
        self.judge = nn.Conv2d(26, judges, 1)
        self.verdict = nn.Conv2d(judges, 16, 1)
        self.gain_in = nn.Conv2d(16, features, 1)
        self.gain_out = nn.Conv2d(16, features, 1)
        self.shift = nn.Conv2d(16, features, 1)
        self.told = nn.Embedding(4, judges) if told else None
        self.feedback = FeedbackBlock(features, units) if body == "feedback" else None
        for index in range(self.block_count):
            self.add_module(f"first_{index}", nn.Conv2d(features, features, 3, padding=1))
            self.add_module(f"second_{index}", nn.Conv2d(features, features, 3, padding=1))
            self.add_module(f"gain_{index}", nn.Conv2d(16, features, 1) if steered and index % 2 else None)
        if outputs > 1:
            self.doubt = nn.Conv2d(features + 17 + scale**2, 32, 1)
            self.deviation = nn.Conv2d(32, scale**2 + 1, 1)

        binomials = [np.poly([1] * order + [-1] * (4 - order)) for order in range(5)]
        filters = np.array(
            [np.outer(a, b).ravel() for i, a in enumerate(binomials) for j, b in enumerate(binomials) if i + j > 1]
        )
        constants = {
            "window_offsets": np.mgrid[-2:3, -2:3].reshape(2, -1),
            "band_filters": filters / np.linalg.norm(filters, axis=1, keepdims=True),
            "subpixel_offsets": (np.mgrid[:scale, :scale].reshape(2, -1) + 0.5) / scale - 0.5,
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values[..., None, None]).float(), persistent=False)

    @torch.no_grad()
    def _compute_terrain_features(self, heights: Tensor) -> _TerrainFeatures:
        batch_size, _, height, width = heights.shape
        dy, dx = self.window_offsets.split(1)
        gaussian = torch.exp(-(dy**2 + dx**2) / 4)
        windows = F.unfold(F.pad(heights, (2,) * 4, value=torch.nan), 5).view(batch_size, -1, height, width)
        differences = windows - heights
        neighbour_mask = ~differences.isnan()
        valid = (~heights.isnan()).float()
        differences = differences.nan_to_num()
        weights = neighbour_mask * gaussian

        def sum_weighted(x: Tensor) -> Tensor:
            return (weights * x).sum(1, keepdim=True)

        yy = sum_weighted(dy * dy) + 1e-5
        xx = sum_weighted(dx * dx) + 1e-5
        yx = sum_weighted(dy * dx)
        yz = sum_weighted(dy * differences)
        xz = sum_weighted(dx * differences)
        y_slope = (xx * yz - yx * xz) / (yy * xx - yx**2)
        x_slope = (yy * xz - yx * yz) / (yy * xx - yx**2)
        residual = (differences - y_slope * dy - x_slope * dx) * neighbour_mask

        variance = sum_weighted(residual**2) / gaussian.sum()
        mean_variance = _sum_windows(variance, 3) / _sum_windows(valid, 3).clamp(min=1)
        residual_rms = variance.sqrt()
        # The ONNX optimizer removes the addition of a constant this close to zero, so a clamp keeps this positive.
        roughness = ((variance + mean_variance) / 2).clamp(min=1e-12).sqrt()
        slope = concatenate_channels([y_slope, x_slope])
        normalized_slope = slope / (y_slope**2 + x_slope**2 + 4 * roughness**2).sqrt()
        rounding_error = sum_weighted((differences - differences.round()) ** 2)
        quantization_indicator = (1 - 20 * rounding_error).clamp(min=0) * (variance * gaussian.sum()).clamp(max=1)
        residual = residual / roughness
        quantization = quantization_indicator / (1 + roughness)
        amplitude = roughness * residual_rms / (residual_rms + 0.1 * roughness)

        confidence = neighbour_mask.all(1, keepdim=True) * amplitude / roughness
        energy = F.conv2d(residual, self.band_filters) ** 2
        band_energy = concatenate_channels([energy, residual_rms / roughness, quantization, valid]) * confidence
        spectrum = _compute_spectrum(band_energy, self.context)
        plane = y_slope * self.subpixel_offsets[:1] + x_slope * self.subpixel_offsets[1:]
        features = concatenate_channels([residual, normalized_slope, quantization_indicator, quantization, valid])
        return _TerrainFeatures(features * valid, spectrum, valid, plane, amplitude, roughness)

    def _embed_degradation(self, spectrum: Tensor, sampling: int) -> Tensor:
        hidden = self.judge(spectrum)
        if self.told:
            hidden = hidden + self.told.weight[sampling, :, None, None]
        embedding = self.activation(self.verdict(self.activation(hidden)))
        if self.steered:
            embedding = embedding * (embedding / 0.6).square().mean(1, keepdim=True).clamp(min=1).rsqrt()
        return embedding

    def _apply_body(self, x: Tensor, embedding: Tensor, valid: Tensor) -> Tensor:
        if self.feedback:
            f_in = x * valid
            x = f_in
            for _ in range(self.steps):
                x = self.feedback(x, f_in)
        for index in range(self.block_count):
            y = self.activation(getattr(self, f"first_{index}")(self.activation(x) * valid))
            gain = getattr(self, f"gain_{index}")
            if gain:
                y = y * (1 + gain(embedding))
            x = x + getattr(self, f"second_{index}")(y * valid)
        return x

    def _predict_standard_deviation(
        self, x: Tensor, embedding: Tensor, residual: Tensor, terrain: _TerrainFeatures
    ) -> Tensor:
        log_amplitude = (terrain.amplitude / terrain.roughness + 0.01).log()
        inputs = concatenate_channels([x, embedding, log_amplitude, (residual**2 + 0.01).log() / 4]).detach()
        factors = (self.deviation(F.relu(self.doubt(inputs))).float().clamp(-8, 8) - 1).exp()
        quantization_variance = terrain.spectrum[:, -2:-1] * factors[:, -1:] ** 2
        return ((terrain.roughness * factors[:, :-1]) ** 2 + quantization_variance).sqrt()

    def forward(self, heights: Tensor, sampling: int = 0) -> Tensor:
        with torch.autocast("cuda" if heights.is_cuda else "cpu", enabled=False):
            terrain = self._compute_terrain_features(heights)
        embedding = self._embed_degradation(terrain.spectrum, sampling)
        skip = self.embed(terrain.features)
        x = skip * (1 + self.gain_in(embedding)) + self.shift(embedding)
        x = self._apply_body(x, embedding, terrain.valid.to(skip.dtype))
        residual = self.head((x + skip) * (1 + self.gain_out(embedding))).float()
        channels = [heights + (terrain.plane + terrain.amplitude * residual)]
        if self.outputs > 1:
            deviation = self._predict_standard_deviation(x, embedding, residual, terrain)
            channels.append(deviation + 0 * heights)  # propagates NaN into voids
        return F.pixel_shuffle(concatenate_channels(channels), self.scale)[None]
