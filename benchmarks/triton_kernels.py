"""Plain Triton kernels for the workloads that need only one, as Triton's tutorials would write them.

They compute in f32 and round once at the end. meshfuse also rounds every bf16 intermediate and divides as
IEEE 754 says, so the comparison favours Triton.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def bias_gelu(
    x: tl.tensor, bias: tl.tensor, y: tl.tensor, n: tl.tensor, columns: tl.constexpr, block: tl.constexpr
) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    v = tl.load(x + i, i < n).to(tl.float32) + tl.load(bias + i % columns, i < n).to(tl.float32)
    tl.store(y + i, 0.5 * v * (1 + tl.erf(v * 0.7071067811865476)), i < n)


@triton.jit
def swiglu(x: tl.tensor, y: tl.tensor, n: tl.tensor, half: tl.constexpr, block: tl.constexpr) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    source = x + i // half * 2 * half + i % half
    gate = tl.load(source, i < n).to(tl.float32)
    up = tl.load(source + half, i < n).to(tl.float32)
    tl.store(y + i, gate * tl.sigmoid(gate) * up, i < n)


@triton.jit
def rope(q: tl.tensor, cosines: tl.tensor, sines: tl.tensor, y: tl.tensor, positions: tl.tensor) -> None:
    token = tl.program_id(0)
    feature = tl.arange(0, 64)[None, :]
    i = token * 4096 + tl.arange(0, 32)[:, None] * 128 + feature
    angle = token % positions * 128 + feature
    low, high = tl.load(q + i).to(tl.float32), tl.load(q + i + 64).to(tl.float32)
    new_low = low * tl.load(cosines + angle) - high * tl.load(sines + angle)
    new_high = high * tl.load(cosines + angle + 64) + low * tl.load(sines + angle + 64)
    tl.store(y + i, new_low)
    tl.store(y + i + 64, new_high)


@triton.jit
def adamw(
    weight: tl.tensor,
    gradient: tl.tensor,
    momentum: tl.tensor,
    variance: tl.tensor,
    lr: tl.tensor,
    n: tl.tensor,
    block: tl.constexpr,
) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    w, g = tl.load(weight + i, i < n), tl.load(gradient + i, i < n).to(tl.float32)
    m = 0.9 * tl.load(momentum + i, i < n) + 0.1 * g
    v = 0.999 * tl.load(variance + i, i < n) + 0.001 * g * g
    tl.store(weight + i, w - lr * (m / (tl.sqrt(v) + 1e-8) + 0.01 * w), i < n)
    tl.store(momentum + i, m, i < n)
    tl.store(variance + i, v, i < n)


@triton.jit
def transpose(x: tl.tensor, y: tl.tensor, n: tl.tensor, tile: tl.constexpr) -> None:
    row = tl.program_id(1) * tile + tl.arange(0, tile)[:, None]
    column = tl.program_id(0) * tile + tl.arange(0, tile)[None, :]
    inside = (row < n) & (column < n)
    tl.store(y + column * n + row, tl.load(x + row * n + column, inside), inside)


@triton.jit
def quantize_fp8(
    x: tl.tensor, quantized: tl.tensor, scales: tl.tensor, n: tl.tensor, block: tl.constexpr
) -> None:
    group = tl.program_id(0) * block + tl.arange(0, block)
    i = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    v = tl.load(x + i, group[:, None] < n).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(v), 1), 1e-4) / 448
    tl.store(quantized + i, tl.clamp(v / scale[:, None], -448, 448), group[:, None] < n)
    tl.store(scales + group, scale, group < n)


@triton.jit
def residual_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    stream: tl.tensor,
    y: tl.tensor,
    n: tl.tensor,
    block: tl.constexpr,
) -> None:
    column = tl.arange(0, block)
    i = tl.program_id(0) * n + column
    v = tl.load(x + i, column < n, 0).to(tl.float32) + tl.load(residual + i, column < n, 0).to(tl.float32)
    tl.store(stream + i, v, column < n)
    inverse_rms = tl.rsqrt(tl.sum(v * v) / n + 1e-6)
    tl.store(y + i, v * inverse_rms * tl.load(weight + column, column < n), column < n)


@triton.jit
def softmax(x: tl.tensor, y: tl.tensor, n: tl.tensor, block: tl.constexpr) -> None:
    column = tl.arange(0, block)
    i = tl.program_id(0) * n + column
    v = tl.load(x + i, column < n, -float("inf")).to(tl.float32)
    powers = tl.exp(v - tl.max(v))
    tl.store(y + i, powers / tl.sum(powers), column < n)


@triton.jit
def cross_entropy(
    logits: tl.tensor, labels: tl.tensor, loss: tl.tensor, n: tl.tensor, block: tl.constexpr
) -> None:
    row = logits + tl.program_id(0) * n
    largest, total = -float("inf"), 0.0
    for start in range(0, n, block):
        column = start + tl.arange(0, block)
        v = tl.load(row + column, column < n, -float("inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(v))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(v - new_largest))
        largest = new_largest
    label = tl.load(labels + tl.program_id(0))
    picked = tl.load(row + label, label != -100).to(tl.float32)
    tl.store(loss + tl.program_id(0), tl.where(label != -100, largest + tl.log(total) - picked, 0))


@dataclass(frozen=True)
class Pointer:
    dtype: str
    elements: int

    @property
    def bytes(self) -> int:
        return self.elements * {"fp8e4nv": 1, "bf16": 2, "fp32": 4, "i64": 8}[self.dtype]


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, int, int]
    arguments: list[Pointer | int | float]
    constants: list[int]

    def compile(self) -> Any:
        """For sm_90 with four warps, specialized on multiples of 16 as a launch would be."""
        names, count = self.kernel.arg_names, len(self.arguments)
        types = [
            f"*{a.dtype}" if isinstance(a, Pointer) else "i32" if isinstance(a, int) else "fp32"
            for a in self.arguments
        ]
        aligned = [i for i, a in enumerate(self.arguments) if isinstance(a, Pointer) or a % 16 == 0]
        source = ASTSource(
            self.kernel,
            dict(zip(names, types + ["constexpr"] * len(self.constants), strict=True)),
            dict(zip(names[count:], self.constants, strict=True)),
            {(i,): [["tt.divisibility", 16]] for i in aligned},
        )
        return triton.compile(
            source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 4, "enable_fp_fusion": True}
        )


def _launches() -> dict[str, Launch]:
    def bf16(elements: int) -> Pointer:
        return Pointer("bf16", elements)

    square, rows, gated, groups, weights = 16384**2, 32768 * 4096, 16384 * 14336, 32768 * 56, 67108867
    state, angles = Pointer("fp32", weights), bf16(8192 * 128)
    logits, labels, loss = bf16(4096 * 128256), Pointer("i64", 4096), Pointer("fp32", 4096)
    quantized, scales = Pointer("fp8e4nv", groups * 128), Pointer("fp32", groups)
    launches = [
        Launch(
            bias_gelu,
            (square // 2048, 1, 1),
            [bf16(square), bf16(16384), bf16(square), square],
            [16384, 2048],
        ),
        Launch(swiglu, (gated // 2048, 1, 1), [bf16(2 * gated), bf16(gated), gated], [14336, 2048]),
        Launch(rope, (4 * 8192, 1, 1), [bf16(rows), angles, angles, bf16(rows), 8192], []),
        Launch(
            adamw, (weights // 1024 + 1, 1, 1), [state, bf16(weights), state, state, 0.001, weights], [1024]
        ),
        Launch(transpose, (256, 256, 1), [bf16(square), bf16(square), 16384], [64]),
        Launch(quantize_fp8, (groups // 16, 1, 1), [bf16(groups * 128), quantized, scales, groups], [16]),
        Launch(
            residual_rms_norm,
            (32768, 1, 1),
            [bf16(rows), bf16(rows), bf16(4096), bf16(rows), bf16(rows), 4096],
            [4096],
        ),
        Launch(softmax, (32768, 1, 1), [bf16(rows), bf16(rows), 4096], [4096]),
        Launch(cross_entropy, (4096, 1, 1), [logits, labels, loss, 128256], [4096]),
    ]
    return {launch.kernel.__name__: launch for launch in launches}


LAUNCHES = _launches()  # by workload, at its default sizes
