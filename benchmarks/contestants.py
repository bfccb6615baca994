"""A race's spellings, made ready to time in JAX and in PyTorch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.data import Inputs
from benchmarks.races import E4M3, FAST, Race, Spelling


@dataclasses.dataclass(frozen=True)
class Contestant:
    """One spelling, bound to its inputs.

    Attributes:
        start: Enqueues the product for every copy of the inputs.
        wait: Waits for what `start` returned, and gives the last copy's result.
    """

    start: Callable[[], Any]
    wait: Callable[[Any], Any]


def in_jax(spelling: Spelling, inputs: list[Inputs]) -> Contestant:
    names = list(inputs[0])

    # Flat arguments, so that the timing does not include walking a pytree.
    @jax.jit
    def function(*arrays: jax.Array) -> list[jax.Array]:
        starts = range(0, len(arrays), len(names))
        return [spelling(**dict(zip(names, arrays[i:], strict=False))) for i in starts]

    arrays = [copy[name] for copy in inputs for name in names]
    return Contestant(
        functools.partial(function, *arrays), lambda outs: outs[-1].block_until_ready()
    )


def in_torch(race: Race, inputs: list[Inputs]) -> Contestant:
    import torch

    def share(array: jax.Array) -> Any:
        if array.dtype == E4M3:
            return torch.from_dlpack(array.view(jnp.uint8)).view(torch.float8_e4m3fn)
        return torch.from_dlpack(array)

    products = [_torch_product(race, **jax.tree.map(share, copy)) for copy in inputs]

    def run() -> list[Any]:
        in_float16 = race.options.get("precision") == "F16_F16_F16"
        torch.backends.cuda.matmul.allow_fp16_accumulation = in_float16
        return [product() for product in products]

    def wait(outs: list[Any]) -> Any:
        torch.cuda.synchronize()
        return outs[-1]

    if len(inputs) == 1:
        return Contestant(run, wait)
    # XLA replays a run of products as a CUDA graph, so PyTorch gets one too.
    wait(run())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = run()
    # The graph does not own its inputs. The closure keeps them alive through `run`.
    return Contestant(lambda _=run: graph.replay(), lambda _: wait(outs))


def _torch_product(
    race: Race, a: Any, b: Any, bias: Any = None, a_scale: Any = None, b_scale: Any = None
) -> Callable[[], Any]:
    import torch

    b = b.T if race.transpose_b else b
    if bias is not None:
        return lambda: torch._addmm_activation(bias, a, b, use_gelu=True)
    if a_scale is None:
        return functools.partial(torch._int_mm if a.dtype == torch.int8 else torch.mm, a, b)
    if a.dtype == torch.int8:
        return lambda: (torch._int_mm(a, b) * a_scale * b_scale.T).to(torch.bfloat16)
    if a_scale.ndim:
        a_scale, b_scale = a_scale.T.contiguous().T, b_scale.T
    fast = race.options.get("precision") == FAST
    return lambda: torch._scaled_mm(
        a, b, a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=fast
    )
