"""Weights in 4 and 8 bits against bfloat16 in XLA, in single products."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltgemm as lt
from benchmarks import experts
from benchmarks.common import check, compile_all, medians, normal, profile_rows
from benchmarks.contestants import Contestant
from benchmarks.models import HIDDEN, WIDTH
from benchmarks.races import BF16, F32
from benchmarks.report import against_target
from benchmarks.timing import warm_up

Store = Callable[[jax.Array], Any]


def _mxfp4(w: jax.Array) -> lt.Packed:
    groups = w.astype(F32).reshape(-1, 32, w.shape[1])
    scale = 2 ** jnp.ceil(jnp.log2(abs(groups).max(1) / 6))
    codes = (groups / scale[:, None]).reshape(w.shape).astype(jnp.float4_e2m1fn)
    return lt.Packed.from_codes(codes, scale.astype(jnp.float8_e8m0fnu), group_size=32)


FORMATS: dict[str, Store] = {
    "uint4": jax.jit(lt.pack),
    "MXFP4": jax.jit(_mxfp4),
    "int8 rows": jax.jit(lambda w: lt.quantize(w.T, jnp.int8, block=(1, -1)).T),
    "FP8 rows": jax.jit(lambda w: lt.quantize(w.T, block=(1, -1)).T),
    "FP8 blocks": jax.jit(lambda w: lt.quantize(w.T, block=(128, 128)).T),
}
ROWS = 1, 16, 64, 256, 8192
_TARGETS = dict.fromkeys(FORMATS, (1.7, 1.65, 1.4, 0.9, 0.9)) | {
    "uint4": (2.7, 2.4, 1.5, 0.9, 0.9),
    "MXFP4": (2.4, 2.2, 1.4, 0.9, 0.9),
}
# Even in 4 bits, this many weights are several times the size of L2.
_COPIES = 8

# The width and the hidden width of some models' MLPs. Not all spread evenly over the GPU.
MLPS = {"Llama 2 13B": (5120, 13824), "Qwen2.5 7B": (3584, 18944), "Gemma 2 9B": (3584, 14336)}
_FEW_ROWS, _WIDTHS_TARGET = (1, 12, 16), 2.3

_dequantize = jax.jit(lambda w: w.dequantize(BF16))


def report(peers: Collection[str], profile: bool) -> Iterator[str]:
    """Each figure is the time of XLA's bfloat16 product over that of the row, with its target."""
    for n, k in ((HIDDEN, WIDTH), (WIDTH, HIDDEN)):
        yield f"| {n} x {k} | {' | '.join(f'{rows} rows' for rows in ROWS)} |"
        yield "|---" * (len(ROWS) + 1) + "|"
        wide = [normal(seed, (k, n), k**-0.5) for seed in range(_COPIES)]
        stored = {name: [store(w) for w in wide] for name, store in FORMATS.items()}
        times = [_time_products(normal(0, (rows, k)), wide, stored, peers) for rows in ROWS]
        yield "| bfloat16 (us) | " + " | ".join(f"{x['bfloat16']:.1f}" for x in times) + " |"
        for name in list(times[0])[1:]:
            targets = _TARGETS.get(name, [None] * len(ROWS))
            cells = [
                against_target(each["bfloat16"] / each[name], target) if name in each else ""
                for each, target in zip(times, targets, strict=True)
            ]
            yield f"| {name} | {' | '.join(cells)} |"
        yield ""
    yield from width_rows()
    yield "\n| moe, 32 tokens of Qwen3 | Ours (us) | Over our bfloat16 | |\n|---|--:|---|--:|"
    yield from _moe_rows(profile)


def width_rows() -> Iterator[str]:
    yield f"| uint4 | N x K | {' | '.join(f'{rows} rows' for rows in _FEW_ROWS)} |"
    yield "|---" * (len(_FEW_ROWS) + 2) + "|"
    for name, widths in MLPS.items():
        for k, n in (widths, widths[::-1]):
            wide = [normal(seed, (k, n), k**-0.5) for seed in range(_COPIES)]
            stored = {"uint4": list(map(FORMATS["uint4"], wide))}
            times = (_time_products(normal(0, (rows, k)), wide, stored, ()) for rows in _FEW_ROWS)
            cells = (against_target(x["bfloat16"] / x["uint4"], _WIDTHS_TARGET) for x in times)
            yield f"| {name} | {n} x {k} | {' | '.join(cells)} |"


def _time_products(
    x: jax.Array, wide: list[jax.Array], stored: dict[str, list[Any]], peers: Collection[str]
) -> dict[str, float]:
    copies = _COPIES if len(x) <= 256 else 1
    programs = {"bfloat16": (jnp.dot, wide)} | {
        name: (lt.linear, ws) for name, ws in stored.items()
    }
    with_peers = len(x) <= 16
    if with_peers and "xla" in peers:
        programs["uint4 in XLA"] = lambda x, w: x @ w.dequantize(BF16), stored["uint4"]
        programs["int8 rows in XLA"] = _scaled_afterwards, stored["int8 rows"]

    def all_copies(product: Callable[..., jax.Array], x: jax.Array, *ws: Any) -> list[jax.Array]:
        # Each product waits for the last, as in a model, or XLA might overlap or merge them.
        outs = []
        for w in ws:
            x, outs = jax.lax.optimization_barrier((x, outs))
            outs = [*outs, product(x, w)]
        return outs

    contestants, _ = compile_all(
        {
            name: (functools.partial(all_copies, f), x, *ws[:copies])
            for name, (f, ws) in programs.items()
        }
    )
    last = np.asarray(x[-1], F32)
    for name, (_, ws) in programs.items():
        values = ws[0] if name == "bfloat16" else _dequantize(ws[0])
        check(
            name,
            warm_up(contestants[name])[0][-1, -256:],
            last @ np.asarray(values[:, -256:], F32),
            0.01,
        )
    if with_peers and "torch" in peers:
        contestants["uint4 in PyTorch's tinygemm"] = _tinygemm(x, wide[0].shape[1])
    return {name: time / copies for name, time in medians(contestants).items()}


def _scaled_afterwards(x: jax.Array, w: lt.Quantized) -> jax.Array:
    return (jnp.dot(x, w.data.T.astype(BF16), preferred_element_type=F32) * w.scale.T).astype(BF16)


def _tinygemm(x: jax.Array, n: int) -> Contestant:
    """It has a packing of its own, and computes `(code - 8) * scale + offset`."""
    import torch

    rows, k = torch.from_dlpack(x), x.shape[1]
    codes = torch.randint(0, 16, (n, k), dtype=torch.uint8, device="cuda")
    scales = torch.rand(k // 128, n, 2, dtype=torch.bfloat16, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    copies = [(packed.clone(), scales.clone()) for _ in range(_COPIES)]
    scale, offset = scales.float().repeat_interleave(128, 0).unbind(-1)
    want = rows.float() @ ((codes.T.float() - 8) * scale + offset)
    found = torch._weight_int4pack_mm(rows, packed, 128, scales)
    check("tinygemm", found.float().cpu().numpy(), want.cpu().numpy(), 0.01)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for w, scales in copies:
            torch._weight_int4pack_mm(rows, w, 128, scales)
    # The graph does not own its inputs, so the closure keeps them alive.
    return Contestant(lambda _=(rows, copies): graph.replay(), lambda _: torch.cuda.synchronize())


def _moe_rows(profile: bool) -> Iterator[str]:
    chosen, (x, weights, *wide) = experts.random_layer(32, *experts.LAYERS["Qwen3"][0][1:])
    stored = [FORMATS["uint4"](w) for w in wide]
    layer = lt.moe, x, chosen, weights
    contestants, _ = compile_all({"wide": (*layer, *wide), "uint4": (*layer, *stored)})
    want = experts.last_token(chosen, x, weights, *map(_dequantize, stored))
    check("moe", warm_up(contestants["uint4"])[-1], want, 0.01)
    times = medians(contestants)
    speedup = against_target(times["wide"] / times["uint4"], 2.2)
    yield f"| uint4 | {times['uint4']:.0f} | {speedup} | |"
    if profile:
        yield from profile_rows(contestants["uint4"])
