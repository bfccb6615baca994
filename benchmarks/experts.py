"""`ragged_dot` and `moe`, against a dense product in XLA that does the same arithmetic."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltgemm as lt
from benchmarks import models
from benchmarks.common import check, compile_all, medians, normal, profile_rows
from benchmarks.contestants import Contestant
from benchmarks.races import F32, FAST
from benchmarks.report import against_target
from benchmarks.timing import warm_up
from jax_ltgemm._backends.devices import current_device

# Groups, M, N and K, and the least that each column's speedup should be.
PRODUCTS = {
    (8, 16384, 4096, 14336): (0.95, 0.93, 1.75, 1.45),
    (32, 32768, 4096, 7168): (0.9, 0.88, 1.65, 1.4),
    (128, 65536, 1536, 2048): (0.85, 0.8, 1.45, 1.2),
    (128, 65536, 2048, 768): (0.85, 0.8, 1.3, 1.1),
}
# The same for the portable kernel, as JAX_LTGEMM_AS_GPU=sm_89 runs it on an H100.
PORTABLE_PRODUCTS = {
    (8, 16384, 4096, 14336): (0.56, 0.53, None, None),
    (128, 65536, 1536, 2048): (0.49, 0.45, None, None),
    (64, 49152, 2816, 2304): (0.48, 0.45, None, None),
}
# Tokens, experts for each token, experts, width and hidden width; and a target for each recipe.
LAYERS = {
    "Mixtral": ((8192, 2, 8, 4096, 14336), {None: 0.92, "fp8_row": 1.2}),
    "Qwen3": ((16384, 8, 128, 2048, 768), {None: 0.8}),
}
# Tokens, width and hidden width, and the target.
GATED = {(8192, 4096, 14336): 1.06, (2048, 2048, 8192): None}
_DECODED_TOKENS, _BYTES_PER_MICROSECOND = 32, 2.9e6
_DECODING_TARGET, _PORTABLE_DECODING_TARGET = 0.8, 0.75
# These products run at the power limit, and the clock takes longer than 40 ms to settle. In turns
# that short, the dense product's time varies by 8% with the contestants beside it.
_SECONDS = 0.2


def report(peers: Collection[str], profile: bool) -> Iterator[str]:
    """The lines of two tables. Each figure is the peer's time over ours, with its target."""
    columns = "Dense (us)", "Forward", "With gradients", "FP8 rows", "FP8 blocks", "PyTorch forward"
    yield f"| Groups, M x N x K | {' | '.join(columns)} |"
    yield "|---|--:|---|---|---|---|--:|"
    is_hopper = current_device().is_hopper
    for shape, targets in (PRODUCTS if is_hopper else PORTABLE_PRODUCTS).items():
        yield _product_row(shape, targets, "torch" in peers)
    yield "\n| moe | Ours (us) | Speedup | Peak MiB, ours / XLA |\n|---|--:|---|--:|"
    decoded = LAYERS["Qwen3"][0][1:]
    if not is_hopper:
        yield from _decoding_rows(decoded, _PORTABLE_DECODING_TARGET, profile)
        return
    for name, (shape, targets) in LAYERS.items():
        yield from _layer_rows(name, shape, targets, profile)
    yield from _decoding_rows(decoded, _DECODING_TARGET, profile)
    yield "\n| gated_mlp forward | XLA (us) | Speedup | Gate fused |\n|---|--:|---|---|"
    yield from (_gated_row(*shape, target) for shape, target in GATED.items())


def _product_row(
    shape: tuple[int, ...], targets: tuple[float | None, ...], with_torch: bool
) -> str:
    groups, m, n, k = shape
    sizes = np.random.default_rng(0).multinomial(m, _shares(groups)).astype(np.int32)
    x, w, g = normal(0, (m, k)), normal(1, (groups, k, n), k**-0.5), normal(2, (m, n))
    ours = functools.partial(lt.ragged_dot, group_sizes=sizes, implementation="cuda")
    fp8 = functools.partial(ours, transpose_rhs=True, precision=FAST)
    programs: dict[str, tuple[Any, ...]] = {
        "dense": (jnp.dot, x, w[0]),
        "forward": (ours, x, w),
        "dense step": (functools.partial(_step, jnp.dot), g, x, w[0]),
        "step": (functools.partial(_step, ours), g, x, w),
    }
    if current_device().has_fp8:
        programs["rows"] = fp8, *(lt.quantize(y, block=(1, -1)) for y in (x, w.mT))
        in_blocks = lt.quantize(x, block=(1, 128)), lt.quantize(w.mT, block=(128, 128))
        programs["blocks"] = fp8, *in_blocks
    contestants, _ = compile_all(programs)
    if with_torch:
        contestants["torch"] = _in_torch(x, w, sizes)

    # The last group depends on the sizes of all the others.
    first = m - int(sizes[-1])
    rows, cotangent, weight = (np.asarray(y, F32) for y in (x[first:], g[first:], w[-1]))
    want = rows[-64:] @ weight
    for name in contestants.keys() - {"dense", "dense step", "step"}:
        got = jnp.from_dlpack(warm_up(contestants[name]))[-64:]
        check(name, got, want, 0.05 if name in ("rows", "blocks") else 0.01)
    _, dx, dw = warm_up(contestants["step"])
    check("the input's gradient", dx[-64:], cotangent[-64:] @ weight.T, 0.01)
    check("the weight's gradient", dw[-1, -64:], rows[:, -64:].T @ cotangent, 0.01)

    times = medians(contestants, seconds=_SECONDS)
    pairs = ("dense", "forward"), ("dense step", "step"), ("dense", "rows"), ("dense", "blocks")
    cells = [
        against_target(times[a] / times[b], x) if b in times else ""
        for (a, b), x in zip(pairs, targets, strict=True)
    ]
    torch = f"{times['dense'] / times['torch']:.2f}" if with_torch else ""
    return f"| {groups}, {m} x {n} x {k} | {times['dense']:.0f} | {' | '.join(cells)} | {torch} |"


def _layer_rows(
    name: str, shape: tuple[int, ...], targets: dict[str | None, float], profile: bool
) -> Iterator[str]:
    tokens, top, _, width, _ = shape
    experts, arrays = random_layer(*shape)
    g = normal(5, (tokens, width))

    def ours(recipe: str | None, g: jax.Array, experts: jax.Array, *arrays: jax.Array) -> Any:
        moe = functools.partial(lt.moe, recipe=recipe, implementation="cuda")
        return _step(lambda x, *rest: moe(x, experts, *rest), g, *arrays)

    dense = functools.partial(_step, functools.partial(models.swiglu, jnp.dot))
    many_rows = (normal(seed, (tokens * top, width)) for seed in (6, 7))
    programs = {"dense": (dense, *many_rows, *(w[0] for w in arrays[2:]))}
    programs |= {str(x): (functools.partial(ours, x), g, experts, *arrays) for x in targets}
    contestants, memory = compile_all(programs)
    mib = {key: each.peak / 2**20 for key, each in memory.items()}
    want = last_token(experts, *arrays)
    for recipe in targets:
        check(name, warm_up(contestants[str(recipe)])[0][-1], want, 0.1 if recipe else 0.01)

    times = medians(contestants, seconds=_SECONDS)
    for recipe, target in targets.items():
        key = str(recipe)
        cells = f"{times[key]:.0f}", against_target(times["dense"] / times[key], target)
        title = f"{name} with gradients, {recipe or 'bfloat16'}"
        yield f"| {title} | {' | '.join(cells)} | {mib[key]:.0f} / {mib['dense']:.0f} |"
        if profile:
            yield from profile_rows(contestants[key])


def _decoding_rows(shape: tuple[int, ...], target: float, profile: bool) -> Iterator[str]:
    """The peer is the time that it takes to read the chosen experts."""
    experts, (x, weights, *matrices) = random_layer(_DECODED_TOKENS, *shape)
    moe = functools.partial(lt.moe, implementation="cuda")
    contestant = compile_all({"ours": (moe, x, experts, weights, *matrices)})[0]["ours"]
    check("decoding", warm_up(contestant)[-1], last_token(experts, x, weights, *matrices), 0.01)
    time = medians({"ours": contestant}, seconds=_SECONDS)["ours"]
    reading = len(np.unique(experts)) * sum(w[0].nbytes for w in matrices) / _BYTES_PER_MICROSECOND
    speedup = against_target(reading / time, target)
    yield f"| Qwen3 decoding {_DECODED_TOKENS} tokens | {time:.0f} | {speedup} | |"
    if profile:
        yield from profile_rows(contestant)


def _gated_row(tokens: int, width: int, hidden: int, target: float | None) -> str:
    _, (x, _, *stacks) = random_layer(tokens, 1, 1, width, hidden)
    arrays = x, *(stack[0] for stack in stacks)
    spellings = {"XLA": functools.partial(models.swiglu, jnp.dot), "ours": lt.gated_mlp}
    contestants, _ = compile_all({name: (f, *arrays) for name, f in spellings.items()})
    want = last_token(np.zeros((1, 1), int), x, np.ones((1, 1)), *stacks)
    check("gated_mlp", warm_up(contestants["ours"])[-1], want, 0.01)
    times, fused = (
        medians(contestants, seconds=_SECONDS),
        "b_gate" in lt.explain(lt.gated_mlp, *arrays)[0].fused,
    )
    speedup = against_target(times["XLA"] / times["ours"], target)
    cells = f"{times['XLA']:.0f}", speedup, "yes" if fused else "no"
    return f"| {tokens} x {width} x {hidden} | {' | '.join(cells)} |"


def _shares(groups: int) -> np.ndarray:
    return np.random.default_rng(1).dirichlet([4.0] * groups)


def random_layer(
    tokens: int, top: int, count: int, width: int, hidden: int
) -> tuple[jax.Array, list[Any]]:
    """Distinct experts for each token, drawn with uneven shares, and `moe`'s other arguments."""
    rng = np.random.default_rng(0)
    scores = np.log(_shares(count)) + rng.gumbel(size=(tokens, count))
    experts = jnp.asarray(np.argsort(-scores)[:, :top].astype(np.int32))
    weights = jnp.asarray(rng.dirichlet([4.0] * top, tokens).astype(F32))
    shapes = (count, width, hidden), (count, width, hidden), (count, hidden, width)
    matrices = [normal(seed, shape, shape[1] ** -0.5) for seed, shape in enumerate(shapes, start=1)]
    return experts, [normal(0, (tokens, width)), weights, *matrices]


def last_token(experts: jax.Array, x: jax.Array, weights: jax.Array, *matrices: jax.Array) -> Any:
    token, total = np.asarray(x[-1], F32), 0
    for expert, weight in zip(np.asarray(experts[-1]), np.asarray(weights[-1]), strict=True):
        w_gate, w_up, w_down = (np.asarray(w[expert], F32) for w in matrices)
        gate = token @ w_gate
        total = total + weight * (gate / (1 + np.exp(-gate)) * (token @ w_up)) @ w_down
    return total


def _step(function: Callable[..., jax.Array], cotangent: jax.Array, *arrays: jax.Array) -> Any:
    out, backward = jax.vjp(function, *arrays)
    return out, *backward(cotangent)


def _in_torch(x: jax.Array, w: jax.Array, sizes: np.ndarray) -> Contestant:
    import torch

    ends = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device="cuda")
    start = functools.partial(torch._grouped_mm, torch.from_dlpack(x), torch.from_dlpack(w), ends)
    return Contestant(start, lambda out: torch.cuda.synchronize() or out)
