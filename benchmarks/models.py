"""Training steps of four whole models, unchanged and with their weighted windows run by patchfold.

    python benchmarks/models.py [--device cuda] [--only NAME ...] [--batch N] [--rounds N] [--autocast]

Needs torch; for "raft" also torchvision, and for "volo" torchvision and timm. Weights and images are random,
so nothing is downloaded. A step is the forward pass, a loss and the backward pass, with no optimiser. It is
timed by the clock, and its memory is the peak above the weights and the images.

Each pair of models is first compared in float32 without TF32, with or without --autocast. The script fails
if an output differs by more than 0.1% of its norm, or a parameter's gradient by more than 2% (RedNet: 5%).
"""

import argparse
import contextlib
import copy
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from peak_memory import peak_bytes
from torch import Tensor, nn

import patchfold as pf
from patchfold.cli.bench.measure import interleaved

# Rounding moves a few activations across a ReLU's kink, which changes gradients far more than outputs.
OUTPUT_BOUND, GRADIENT_BOUND = 1e-3, 2e-2


@functools.cache
def outlook_places(height: int, width: int, heads: int, device: torch.device) -> Tensor:
    """For each entry of VOLO's matrices, its place in the flattened weights ``(height, width, heads, 25)``.

    Along an axis, entry (i, j) of window n carries element 2n-1+j to output 2n-1+i, whose tap j-i+2 that is.
    An output beyond the border does not exist. Its entries go to a tap on the padding, which adds nothing.
    """

    def along(size: int) -> tuple[Tensor, Tensor]:
        n, i, j = torch.meshgrid(*map(torch.arange, ((size + 1) // 2, 3, 3)), indexing="ij")
        output = 2 * n - 1 + i
        return output.clamp(0, size - 1), (j - i + 2).masked_fill(output < 0, 0).masked_fill(
            output >= size, 4
        )

    row, row_tap = (each.view(-1, 1, 1, 3, 1, 3, 1) for each in along(height))
    column, column_tap = (each.view(1, -1, 1, 1, 3, 1, 3) for each in along(width))
    head = torch.arange(heads).view(-1, 1, 1, 1, 1)
    return (((row * width + column) * heads + head) * 25 + row_tap * 5 + column_tap).flatten().to(device)


def outlook_attention(layer: Any, x: Tensor) -> Tensor:
    """For timm's layer of 3×3 windows with stride 2. One scatter overlap-adds its matrices."""
    batch, height, width, _ = x.shape
    logits = layer.attn(layer.pool(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)) * layer.scale
    matrices = layer.attn_drop(logits.reshape(batch, -1, 9).softmax(-1)).flatten(1)
    places = outlook_places(height, width, layer.num_heads, x.device).expand(batch, -1)
    weight = matrices.new_zeros(batch, height * width * layer.num_heads * 25).scatter_add_(
        1, places, matrices
    )
    y = pf.adaptive_conv(layer.v(x), weight.view(batch, height, width, -1, 25), 5, channels_last=True)
    return layer.proj_drop(layer.proj(y))


def volo() -> tuple[nn.Module, nn.Module]:
    from timm.models.volo import OutlookAttention, volo_d1_224

    unchanged = volo_d1_224()  # All its rates of dropout are 0.
    swapped = copy.deepcopy(unchanged)
    layers = [layer for layer in swapped.modules() if isinstance(layer, OutlookAttention)]
    assert [(layer.kernel_size, layer.stride, layer.padding) for layer in layers] == [(3, 2, 1)] * 4
    for layer in layers:
        layer.forward = functools.partial(outlook_attention, layer)
    return unchanged, swapped


def convex_upsampling(flow: Tensor, up_mask: Tensor, factor: int = 8) -> Tensor:
    """In float32 under autocast too, as torchvision's is: bfloat16 would round long flows to whole pixels."""
    logits = up_mask.float().unflatten(1, (1, 9, factor, factor))
    with torch.autocast(flow.device.type, enabled=False):
        return pf.adaptive_conv(factor * flow, logits, 3, softmax=True, upsample=factor)


class Raft(nn.Module):
    """torchvision's upsampling is a global function, so it is swapped for the length of a call."""

    def __init__(self, model: nn.Module, upsampling: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.upsampling = model, upsampling

    def forward(self, first: Tensor, second: Tensor) -> list[Tensor]:
        with mock.patch("torchvision.models.optical_flow.raft.upsample_flow", self.upsampling):
            flows = self.model(first, second, num_flow_updates=12)
        self.model.corr_block.corr_pyramid = []  # Kept, it would hide its size from the next step's peak.
        return flows


def raft() -> tuple[nn.Module, nn.Module]:
    from torchvision.models.optical_flow.raft import raft_large, upsample_flow

    model = raft_large()
    return Raft(model, upsample_flow), Raft(model, convex_upsampling)


def conv_norm(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Involution(nn.Module):
    """Each output's kernels, one for every 16 channels, are predicted from the pixels at that output."""

    def __init__(self, channels: int, kernel: int, stride: int, fused: bool) -> None:
        super().__init__()
        self.kernel, self.fused, self.window = kernel, fused, {"stride": stride, "padding": kernel // 2}
        self.predict = nn.Sequential(
            nn.AvgPool2d(stride) if stride > 1 else nn.Identity(),
            conv_norm(channels, channels // 4),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels // 4, channels // 16 * kernel**2, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        weight = self.predict(x).unflatten(1, (-1, self.kernel**2))
        if self.fused:
            return pf.adaptive_conv(x, weight, self.kernel, **self.window)
        columns = F.unfold(x, self.kernel, **self.window).view(*weight.shape[:2], 16, *weight.shape[2:])
        return (weight.unsqueeze(2) * columns).sum(3).flatten(1, 2)


def involution_unit(channels: int, kernel: int, stride: int, fused: bool) -> nn.Module:
    involution = Involution(channels, kernel, stride, fused)
    return nn.Sequential(involution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, fused: bool) -> None:
        super().__init__()
        self.shortcut = nn.Identity() if inputs == 4 * width else conv_norm(inputs, 4 * width, 1, stride)
        self.branch = nn.Sequential(
            conv_norm(inputs, width),
            nn.ReLU(inplace=True),
            involution_unit(width, 7, stride, fused),
            conv_norm(width, 4 * width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x), inplace=True)


def rednet(fused: bool) -> nn.Module:
    """In the style of RedNet-26: a ResNet with 7×7 involutions in its blocks, and a 3×3 one in its stem."""
    layers = [conv_norm(3, 32, 3, 2), nn.ReLU(inplace=True), involution_unit(32, 3, 1, fused)]
    layers += [conv_norm(32, 64, 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, strides in ((64, [1]), (128, [2, 1]), (256, [2, 1, 1, 1]), (512, [2])):
        for stride in strides:
            layers.append(Bottleneck(channels, width, stride, fused))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def leaky_convs(widths: Sequence[int], stride: int = 1) -> nn.Sequential:
    """The first has the stride. Their weights keep the signal's size, so that the cost volumes matter."""
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        conv = nn.Conv2d(inputs, outputs, 3, 1 if layers else stride, 1)
        nn.init.kaiming_normal_(conv.weight, 0.1)
        layers.extend([conv, nn.LeakyReLU(0.1, inplace=True)])
    return layers


def warp(x: Tensor, flow: Tensor) -> Tensor:
    height, width = x.shape[2:]
    across = (torch.arange(width, device=x.device) + flow[:, 0].float()) * (2 / (width - 1)) - 1
    down = (torch.arange(height, device=x.device)[:, None] + flow[:, 1].float()) * (2 / (height - 1)) - 1
    return F.grid_sample(x, torch.stack([across, down], -1), align_corners=True).to(x.dtype)


class Pwc(nn.Module):
    """In the style of PWC-Net: on five levels, from coarse to fine, a 9×9 cost volume corrects the flow."""

    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.fused, widths = fused, (3, 16, 32, 64, 96, 128, 196)
        self.encoders = nn.ModuleList(leaky_convs((a, b, b), 2) for a, b in itertools.pairwise(widths))
        self.decoders = nn.ModuleList(
            leaky_convs((81 + width + 2, 128, 96, 64, 32)).append(nn.Conv2d(32, 2, 3, padding=1))
            for width in reversed(widths[2:])
        )

    def costs(self, first: Tensor, second: Tensor) -> Tensor:
        _, channels, height, width = first.shape
        if self.fused:
            return pf.local_correlation(first, second, 9, scale=1 / channels).squeeze(1)
        padded = F.pad(second, (4, 4, 4, 4))
        shifted = (padded[:, :, i : i + height, j : j + width] for i in range(9) for j in range(9))
        return torch.stack([(first * each).mean(1) for each in shifted], 1)

    def forward(self, first: Tensor, second: Tensor) -> list[Tensor]:
        pyramid, flows = [torch.cat([first, second])], []
        for encoder in self.encoders:
            pyramid.append(encoder(pyramid[-1]))
        for decoder in self.decoders:
            first, second = pyramid.pop().chunk(2)
            if flows:
                flow = 2 * F.interpolate(flows[-1], scale_factor=2, mode="bilinear")
                second = warp(second, flow)
            else:
                flow = torch.zeros_like(first[:, :2])
            costs = F.leaky_relu(self.costs(first, second), 0.1)
            flows.append(flow + decoder(torch.cat([costs, first, flow], 1)))
        return flows


def twins(build: Callable[[bool], nn.Module]) -> tuple[nn.Module, nn.Module]:
    unchanged, swapped = build(False), build(True)
    swapped.load_state_dict(unchanged.state_dict())
    return unchanged, swapped


def class_loss(scores: Tensor) -> Tensor:
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device) % scores.shape[1])


def flow_loss(flow: Tensor) -> Tensor:
    """The true flow is taken to be zero."""
    return flow.square().mean()


class Case(NamedTuple):
    build: Callable[[], tuple[nn.Module, nn.Module]]  # the unchanged model and the swapped one
    loss: Callable[[Tensor], Tensor]  # of each output
    batch: int  # on CUDA
    images: int
    size: tuple[int, int]
    gradient_bound: float = GRADIENT_BOUND


CASES = {
    "volo": Case(volo, class_loss, 64, 1, (224, 224)),
    "raft": Case(raft, flow_loss, 6, 2, (368, 496)),
    # The unchanged RedNet's own gradients differ by about 1% between float32 and float64.
    "rednet": Case(functools.partial(twins, rednet), class_loss, 64, 1, (224, 224), 5e-2),
    "pwc": Case(functools.partial(twins, Pwc), flow_loss, 8, 2, (384, 448)),
}


def step(case: Case, model: nn.Module, images: list[Tensor], autocast: bool) -> tuple[Sequence[Tensor], ...]:
    """The outputs, and the gradients of all parameters."""
    with torch.autocast(images[0].device.type, torch.bfloat16, enabled=autocast):
        result = model(*images)
    outputs = result if isinstance(result, list) else [result]
    loss = sum(case.loss(output.float()) for output in outputs)
    return [output.detach() for output in outputs], torch.autograd.grad(loss, list(model.parameters()))


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


def largest_difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """Of any one tensor, over its norm.

    A bias before a normalisation has no gradient but rounding errors. So no norm counts as less than a
    ten-thousandth of the largest.
    """
    differences = torch.stack([(a - b).norm() for a, b in zip(ours, theirs, strict=True)])
    norms = torch.stack([each.norm() for each in theirs])
    return float((differences / norms.clamp(min=1e-4 * norms.max())).max())


def check(name: str, models: Sequence[nn.Module], images: list[Tensor]) -> None:
    case = CASES[name]
    with without_tf32():
        theirs, ours = (step(case, model, images, autocast=False) for model in models)
    outputs, gradients = map(largest_difference, ours, theirs)
    print(f"  {'difference':<12}outputs {outputs:.1e}, gradients {gradients:.1e}", flush=True)
    if not (outputs <= OUTPUT_BOUND and gradients <= case.gradient_bound):
        raise SystemExit(f"{name} differs: the bounds are {OUTPUT_BOUND:.0e} and {case.gradient_bound:.0e}")


def seconds(call: Callable[[], Any], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def report(what: str, unit: str, unchanged: float, swapped: float) -> None:
    both = f"unchanged {unchanged:>8.1f} {unit:<5}patchfold {swapped:>8.1f} {unit:<5}"
    print(f"  {what:<12}{both}ratio {unchanged / swapped:.2f}", flush=True)


def compare(name: str, device: str, batch: int | None, rounds: int, autocast: bool) -> None:
    case = CASES[name]
    batch = batch or (case.batch if device == "cuda" else max(1, case.batch // 16))
    print(f"{name}, batch {batch} of {case.size[0]}x{case.size[1]}", flush=True)
    torch.manual_seed(0)
    models = [model.to(device).train() for model in case.build()]
    images = [torch.randn(batch, 3, *case.size, device=device) for _ in range(case.images)]
    check(name, models, images)
    steps = [functools.partial(step, case, model, images, autocast) for model in models]
    for call in steps:  # TF32 and autocast bring other kernels than the check's.
        call()
    times = interleaved([functools.partial(seconds, call, device) for call in steps], rounds, len(steps))
    report("step", "ms", *(1e3 * each for each in times))
    report("peak memory", "MiB", *(peak_bytes(call, device) / 2**20 for call in steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--batch", type=int, help="by default a real one on CUDA, and a sixteenth on the CPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--autocast", action="store_true", help="time and measure the steps in bfloat16")
    flags = parser.parse_args()
    precision = "bfloat16 autocast" if flags.autocast else "float32"
    print(f"{precision}, PyTorch {torch.__version__}, {pf.backend_status()[flags.device].detail}")
    for name in flags.only:
        compare(name, flags.device, flags.batch, flags.rounds, flags.autocast)


if __name__ == "__main__":
    main()
