"""Untrained networks that transformers has no class for: detectors, U-Nets, generators and keyword spotters."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def layer(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1, after: type = nn.ReLU
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), after())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class CrossStage(nn.Module):
    """Half of the channels go through residual blocks, and every block's result is concatenated."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.split, self.join = layer(inputs, outputs, after=nn.SiLU), layer((2 + depth) * half, outputs, after=nn.SiLU)
        pairs = ([layer(half, half, 3, after=nn.SiLU) for _ in range(2)] for _ in range(depth))
        self.blocks = nn.ModuleList(Residual(*pair) for pair in pairs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.split(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.join(torch.cat(parts, 1))


class Detector(nn.Module):
    """One stage, with a pyramid of pools, a top-down path and three heads, in the manner of the small YOLOs."""

    def __init__(self) -> None:
        super().__init__()
        widths = (16, 32, 64, 128, 256)
        self.stem = layer(3, widths[0], 3, 2, after=nn.SiLU)
        self.stages = nn.ModuleList(
            nn.Sequential(layer(a, b, 3, 2, after=nn.SiLU), CrossStage(b, b, depth))
            for (a, b), depth in zip(pairwise(widths), (1, 2, 2, 1), strict=True)
        )
        self.narrow, self.widen = layer(256, 128, after=nn.SiLU), layer(512, 256, after=nn.SiLU)
        self.merges = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.heads = nn.ModuleList(nn.Sequential(layer(n, 64, 3), nn.Conv2d(64, 84, 1)) for n in (256, 128, 64))

    def forward(self, image: Tensor) -> Tensor:
        maps = [self.stem(image)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pools = [self.narrow(maps.pop())]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        levels = [self.widen(torch.cat(pools, 1))]
        for merge in self.merges:
            levels.append(merge(torch.cat([functional.interpolate(levels[-1], scale_factor=2), maps.pop()], 1)))
        return torch.cat([head(x).flatten(2) for head, x in zip(self.heads, levels, strict=True)], 2).sigmoid()


class UNet(nn.Module):
    """On pictures it enlarges bilinearly. On volumes it has transposed convolutions and instance norms."""

    def __init__(self, axes: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        conv, norm = (nn.Conv2d, nn.BatchNorm2d) if axes == 2 else (nn.Conv3d, nn.InstanceNorm3d)

        def twice(a: int, b: int) -> nn.Module:
            return nn.Sequential(*(x for n in (a, b) for x in (conv(n, b, 3, padding=1), norm(b), nn.LeakyReLU())))

        def enlarge(n: int) -> nn.Module:
            return nn.Upsample(scale_factor=2, mode="bilinear") if axes == 2 else nn.ConvTranspose3d(n, n, 2, 2)

        self.pool = (nn.MaxPool2d if axes == 2 else nn.MaxPool3d)(2)
        self.down = nn.ModuleList(twice(a, b) for a, b in pairwise(widths))
        self.enlarge = nn.ModuleList(map(enlarge, widths[:1:-1]))
        self.up = nn.ModuleList(twice(a + b, b) for a, b in pairwise(widths[:0:-1]))
        self.last = conv(widths[1], 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        maps = [self.down[0](image)]
        for down in self.down[1:]:
            maps.append(down(self.pool(maps[-1])))
        x = maps.pop()
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat([maps.pop(), enlarge(x)], 1))
        return self.last(x)


def generator() -> nn.Module:
    """From noise to a picture by transposed convolutions, as DCGAN."""
    layers = [nn.ConvTranspose2d(100, 512, 4)]
    for a, b in pairwise((512, 256, 128, 64, 3)):
        layers += [nn.BatchNorm2d(a), nn.ReLU(), nn.ConvTranspose2d(a, b, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh())


def stylizer() -> nn.Module:
    """From a picture to a picture, with reflected edges and instance norms, as in style transfer."""

    def normed(a: int, b: int, size: int = 3, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(a, b, size, stride, size // 2, padding_mode="reflect")
        return nn.Sequential(convolution, nn.InstanceNorm2d(b, affine=True), nn.ReLU())

    return nn.Sequential(
        *(normed(3, 32, 9), normed(32, 64, stride=2), normed(64, 128, stride=2)),
        *(Residual(normed(128, 128), normed(128, 128)) for _ in range(3)),
        *(nn.ConvTranspose2d(128, 64, 3, 2, 1, 1), nn.ReLU(), nn.Upsample(scale_factor=2), normed(64, 32)),
        nn.Conv2d(32, 3, 9, padding=4, padding_mode="reflect"),
    )


def vocoder() -> nn.Module:
    """From a spectrogram to sound, with long and dilated filters, as HiFi-GAN."""
    layers: list[nn.Module] = [nn.Conv1d(80, 256, 7, padding=3)]
    for width, factor in ((128, 8), (64, 8), (32, 4)):
        layers += [nn.LeakyReLU(0.1), nn.ConvTranspose1d(2 * width, width, 2 * factor, factor, factor // 2)]
        for size, dilation in ((3, 1), (3, 3), (7, 1), (7, 5), (11, 3)):
            layers.append(Residual(nn.LeakyReLU(0.1), nn.Conv1d(width, width, size, 1, "same", dilation)))
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.Conv1d(32, 1, 7, padding=3), nn.Tanh())


class Shuffled(nn.Module):
    """A unit of ShuffleNet V2. With a stride of 2, it doubles the channels."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        half = outputs // 2
        self.side = nn.Sequential(layer(inputs, inputs, 3, 2, inputs, nn.Identity), layer(inputs, half))
        self.main = nn.Sequential(
            layer(inputs if stride > 1 else half, half),
            layer(half, half, 3, stride, half, nn.Identity),
            layer(half, half),
        )
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        kept, changed = (self.side(x), x) if self.stride > 1 else x.chunk(2, 1)
        x = torch.cat([kept, self.main(changed)], 1)
        return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def classifier(features: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes))


def shufflenet() -> nn.Module:
    layers = [layer(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)]
    for (a, b), depth in zip(pairwise((24, 116, 232, 464)), (3, 7, 3), strict=True):
        layers += [Shuffled(a, b, 2), *(Shuffled(b, b, 1) for _ in range(depth))]
    return nn.Sequential(*layers, layer(464, 1024), classifier(1024, 1000))


def keyword_spotter() -> nn.Module:
    """Depthwise separable layers on a second of spectrogram, as DS-CNN."""
    separable = (x for _ in range(4) for x in (layer(64, 64, 3, groups=64), layer(64, 64)))
    return nn.Sequential(nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.ReLU(), *separable, classifier(64, 12))


def command_spotter() -> nn.Module:
    """Long depthwise filters along time, as MatchboxNet."""

    def separable(a: int, b: int, size: int, dilation: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv1d(a, a, size, 1, "same", dilation, a), nn.Conv1d(a, b, 1), nn.ReLU())

    blocks = (Residual(separable(64, 64, size), separable(64, 64, size)) for size in (13, 15, 17))
    ends = separable(64, 128, 29, 2), nn.Conv1d(128, 128, 1), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Conv1d(128, 35, 1)
    return nn.Sequential(separable(64, 128, 11), nn.Conv1d(128, 64, 1), *blocks, *ends)


def recurrent() -> nn.Module:
    return nn.LSTM(128, 256, num_layers=2, bidirectional=True)
