"""Fuses the bias, the residual and the activation that follow a product.

The pass walks forward from the product for as long as each value has only one use:

    activation(x @ w + bias + residual)

Casts, transposes and reshapes may stand anywhere between, and each term may be absent.
"""

import dataclasses
import functools
import math
from collections.abc import Container, Sequence
from typing import Any

import jax

from jax_ltgemm._api.custom_activation import saving_little
from jax_ltgemm._convert.equations import PRODUCTS
from jax_ltgemm._convert.graph import Node, Value, before_broadcasts
from jax_ltgemm._convert.patterns import match_activation
from jax_ltgemm._convert.policy import is_misaligned
from jax_ltgemm._convert.products import Multiply
from jax_ltgemm._convert.sites import Site
from jax_ltgemm._core.activations import Activation
from jax_ltgemm._core.dtypes import BF16, F32, SIXTEEN_BIT
from jax_ltgemm._gemm.derivatives import jvp_of_nonzero

# From this many outputs on, saving XLA's pass for GELU outweighs the cost of a custom call.
_MANY_OUTPUTS = 2**20


def fuse_epilogues(sites: list[Site]) -> list[Site]:
    taken, fused = {node for site in sites for node in site.nodes}, []
    for site in sites:
        is_bare = isinstance(site.call, Multiply) and len(site.nodes) == 1
        fused.append(_Chain(site).fuse(taken) if is_bare else site)
        taken.update(fused[-1].nodes)
    return fused


@dataclasses.dataclass(frozen=True)
class _ActivatedApartInTraining:
    """Under differentiation, XLA applies the activation, so that the rest can stay fused."""

    call: Multiply

    def __call__(self, **inputs: jax.Array) -> jax.Array:
        return _activated(self.call, inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _activated(call: Multiply, inputs: dict[str, jax.Array]) -> jax.Array:
    return call(**inputs)


@functools.partial(_activated.defjvp, symbolic_zeros=True)
def _activated_jvp(call: Multiply, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    def apart(inputs: dict[str, jax.Array]) -> jax.Array:
        assert call.activation
        z = dataclasses.replace(call, activation=None)(**inputs)
        return saving_little(call.activation, call.activation, z)

    return jvp_of_nonzero(apart, primals, tangents)


def _lacks_a_preactivation(site: Site, call: Multiply) -> bool:
    """In FP8, cuBLASLt cannot write GELU's argument too, and would write the product in float32."""
    is_dense = not (site.origin.is_frozen or call.w_axes.batch or call.w_axes.groups)
    needs_it = call.activation and not call.activation.saves_result
    return bool(call.recipe and is_dense and needs_it and call.out_type.dtype == BF16)


class _Chain:
    """The nodes after a product that it could absorb so far."""

    def __init__(self, site: Site) -> None:
        assert isinstance(site.call, Multiply)
        self.site, self.call, self.value = site, site.call, site.result
        self.nodes, self.addends = list[Node](), dict[str, Value]()
        self.moves: list[tuple[str, tuple[Any, ...]]] = []
        self.columns = site.call.columns  # The axes of `value` that are the weight's outputs.

    def fuse(self, taken: Container[Node]) -> Site:
        """The site with the longest chain that ends in something worth fusing."""
        best = self.site
        while self._is_plain(self.value):
            match, node = match_activation(self.value), self.value.only_user
            if match and not self.call.activation and self._may_fuse(*match):
                self.call = dataclasses.replace(self.call, activation=match[0])
                nodes, is_worth_it = match[1], True
            elif node and node not in taken and self._is_plain(*node.results) and self._take(node):
                nodes, is_worth_it = [node], node.name == "add" or self._saves_a_cast(node, best)
            else:
                break
            self.nodes, self.value = self.nodes + nodes, nodes[-1].results[0]
            best = self._as_site() if is_worth_it else best
        return best

    def _as_site(self) -> Site:
        out_type = self.call.out_type.update(dtype=self.value.aval.dtype)
        call = dataclasses.replace(self.call, out_type=out_type, moves=tuple(self.moves))
        whole = _ActivatedApartInTraining(call) if _lacks_a_preactivation(self.site, call) else call
        site = self.site.absorbing(*self.nodes, call=whole, **self.addends)
        return dataclasses.replace(site, is_faster=self._beats_xla())

    def _is_plain(self, *values: Value) -> bool:
        """Whether they are one value, with a type that the product can give in place of its own."""
        if len(values) != 1:
            return False
        aval, own = values[0].aval, self.site.result.aval
        if getattr(aval, "dtype", None) not in (F32, *SIXTEEN_BIT) or aval.weak_type:
            return False
        is_sharded = any(aval.sharding.spec.partitions) or any(own.sharding.spec.partitions)
        is_placed_alike = not is_sharded or (aval.sharding == own.sharding and not self.moves)
        return is_placed_alike and aval.manual_axis_type == own.manual_axis_type

    def _take(self, node: Node) -> bool:
        """Notes what the node does, if the product can do that."""
        shape, params = node.results[0].aval.shape, node.eqn.params
        match node.name:
            case "convert_element_type":
                # cuBLASLt would round an addend that is wider than the result.
                itemsize = node.results[0].aval.dtype.itemsize
                return all(x.aval.dtype.itemsize <= itemsize for x in self.addends.values())
            case "add" if shape == self.value.aval.shape and not self.call.activation:
                (addend,) = (x for x in node.operands if x is not self.value)
                return self._take_addend(addend)
            case "transpose" if not any(self.value.aval.sharding.spec.partitions):
                self.moves.append(("transpose", params["permutation"]))
                self.columns = tuple(map(params["permutation"].index, self.columns))
                return True
            case "reshape" if params["dimensions"] is None:
                return not any(self.value.aval.sharding.spec.partitions) and self._reshape(shape)
        return False

    def _reshape(self, shape: tuple[Any, ...]) -> bool:
        """The outputs must be the last axes, before and afterwards."""
        rank = self.value.aval.ndim
        starts = [i for i in range(len(shape)) if math.prod(shape[i:]) == self.site.product.n]
        if not starts or self.columns != tuple(range(rank - len(self.columns), rank)):
            return False
        self.moves.append(("reshape", shape))
        self.columns = tuple(range(starts[-1], len(shape)))
        return True

    def _take_addend(self, addend: Value) -> bool:
        axes, shape = self.site.weight_axes, self.value.aval.shape
        if axes.batch or axes.groups:
            return False
        source, varies = before_broadcasts(addend)
        # In a single row, only its origin tells a residual from a bias.
        is_computed = (
            self.site.is_decoding and source.aval.shape == shape and source not in self.site.origins
        )
        if varies == [axis for axis in self.columns if shape[axis] != 1] and not is_computed:
            return self._add("bias", source)
        # Of our kernels only that for few rows takes a residual, and cuBLASLt's must need no copy.
        is_in_order = self.site.side == 1 and all(name == "reshape" for name, _ in self.moves)
        suits_cublaslt = not (self.site.origin.is_frozen or is_misaligned(self.site.product))
        may_fuse = is_in_order and (self.site.is_decoding or suits_cublaslt)
        is_whole = addend.aval.shape == shape and source.aval.size == addend.aval.size
        return may_fuse and is_whole and self._add("c", addend)

    def _add(self, name: str, addend: Value) -> bool:
        return name not in self.addends and bool(self.addends.setdefault(name, addend))

    def _saves_a_cast(self, node: Node, best: Site) -> bool:
        """Whether the node narrows a fused result, as after an activation in float32."""
        itemsize = node.results[0].aval.dtype.itemsize
        narrows = node.name == "convert_element_type" and itemsize < self.value.aval.dtype.itemsize
        return narrows and best is not self.site

    def _may_fuse(self, activation: Activation, nodes: list[Node]) -> bool:
        """One that the kernel lacks would cost a float32 result. XLA does a gate in one pass."""
        site, (result,) = self.site, nodes[-1].results
        in_our_kernel = site.weight_axes.groups or site.is_decoding
        factors = (x for node in result.users if node.name == "mul" for x in node.operands)
        is_gate = any(x is not result and _follows_a_product(x) for x in factors)
        return bool(activation.cublaslt_epilogue or in_our_kernel) and not is_gate

    def _beats_xla(self) -> bool:
        """XLA fuses a bias, a residual and ReLU by itself, but makes a second pass for GELU."""
        product, activation = self.site.product, self.call.activation
        outputs = product.m * product.n * product.batch
        is_large = not isinstance(outputs, int) or outputs >= _MANY_OUTPUTS
        has_16_bits = product.dtype in SIXTEEN_BIT and self.value.aval.dtype in SIXTEEN_BIT
        return bool(activation and activation.name == "gelu") and is_large and has_16_bits


def _follows_a_product(value: Value, steps: int = 3) -> bool:
    node = value.producer
    if not node or node.name in PRODUCTS:
        return bool(node)
    return steps > 0 and any(_follows_a_product(x, steps - 1) for x in node.operands)
