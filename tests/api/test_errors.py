"""Bad input raises while tracing, and names the argument, what was given and the remedy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ltgemm as lt
from jax_ltgemm import linen
from tests.support.oracle import BF16, C64, F16, F32, I8, I32


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


BAD_VALUES = [
    ({"a": ones()}, "a is a scalar.*use alpha"),
    ({"b": ones(6, 5)}, r"\(4, 300\).*\(6, 5\).*300 and 6.*transpose"),
    ({"transpose_b": True}, "transpose_b=True.*300 and 5"),
    ({"a": ones(300), "transpose_a": True}, r"transpose_a.*\(300,\).*Leave"),
    ({"a": ones(2, 4, 300), "b": ones(3, 300, 5)}, r"batch.*\(2, 4, 300\).*\(3, 300, 5\).*equal"),
    ({"c": ones(5, 4)}, r"c has shape \(5, 4\).*\(4, 5\).*Reshape"),
    ({"c": ones(2, 4, 5)}, r"c has shape \(2, 4, 5\).*enlarging"),
    ({"c": ones(5, 4), "beta": 0}, "c has shape"),
    ({"bias": ones(4)}, r"bias has shape \(4,\).*\(5,\).*as c"),
    ({"bias": ones(1, 5)}, r"bias has shape \(1, 5\)"),
    ({"alpha": ones(4)}, r"alpha has shape \(4,\).*scalar.*a_scale"),
    ({"beta": ones(2)}, r"beta has shape \(2,\)"),
    ({"out_scale": ones(4, 1)}, r"out_scale has shape \(4, 1\)"),
    ({"a_scale": ones(4)}, r"a_scale has shape \(4,\).*ambiguous.*None"),
    ({"a": ones(300), "a_scale": ones(300)}, "a_scale.*a is a vector.*second axis"),
    ({"b_scale": ones(1, 1, 5)}, r"b_scale has shape \(1, 1, 5\).*rank of b"),
    ({"a_scale": ones(4, 2)}, r"a_scale has shape \(4, 2\).*1, 300, or 3 .*Orient"),
    ({"b_scale": ones(5, 1)}, r"b_scale has shape \(5, 1\)"),
    ({"a": ones(2, 4, 300), "a_scale": ones(3, 4, 1)}, r"batch.*a_scale has shape \(3, 4, 1\)"),
    ({"activation": "mish"}, "activation is 'mish'.*gelu.*silu.*jax.nn.mish"),
    ({"activation": jnp.sum}, r"activation.*\(4, 5\) into \(\).*elementwise"),
    ({"precision": "best"}, "precision is 'best'.*highest"),
    ({"precision": ("high",) * 3}, "precision is"),
    ({"precision": lax.DotAlgorithm(F16, BF16, F32)}, "precision is.*Preset"),
    ({"precision": "ANY_F8_ANY_F8_F32"}, "needs FP8 operands, but a is float32"),
    ({"implementation": "cublas"}, "implementation is 'cublas'.*cuda.*cublaslt"),
]

BAD_TYPES = [
    ({"a": None}, "a is of type NoneType"),
    ({"b": [[1.0] * 5] * 300}, "b is of type list. Pass an array"),
    ({"b": ones(300, 5, dtype=object)}, "b is an array of object"),
    ({"out_sharding": "x"}, "out_sharding is 'x'.*PartitionSpec"),
    ({"a": ones(4, 300, dtype=I32)}, "a has type int32.*bfloat16.*astype"),
    ({"b": ones(300, 5, dtype=jnp.float8_e4m3fnuz)}, "b has type float8_e4m3fnuz"),
    ({"b": np.ma.ones((300, 5))}, r"b is a masked array.*b\.filled"),
    ({"alpha": "2"}, "alpha is of type str"),
    ({"bias": object()}, "bias is of type object"),
    ({"alpha": 1j}, "alpha is complex.*float32.*Convert"),
    ({"c": ones(4, 5, dtype=C64)}, "c is complex"),
    ({"activation": 3}, "activation is 3"),
    ({"activation": lambda z: z * 1j}, "activation returned complex64"),
    ({"out_dtype": "uint8"}, "out_dtype is 'uint8'.*int32"),
    ({"out_dtype": "nonsense"}, "out_dtype is 'nonsense'"),
    ({"out_dtype": np.float64}, "out_dtype is float64.*jax_enable_x64"),
    ({"a": ones(4, 300, dtype=C64), "out_dtype": F32}, "out_dtype.*complex64 operands"),
    ({"transpose_a": "T"}, "transpose_a is 'T'.*True or False"),
    ({"return_amax": None}, "return_amax is None"),
    ({"tuning": {"autotune": False}}, "tuning is .*Tuning"),
]


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [(ValueError, *case) for case in BAD_VALUES] + [(TypeError, *case) for case in BAD_TYPES],
)
def test_bad_input(error, changes, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: lt.gemm(**{"a": ones(4, 300), "b": ones(300, 5)} | changes))


def test_insisting_on_cublaslt_names_the_platform():
    on_cpu = jax.default_device(jax.devices("cpu")[0])
    with on_cpu, pytest.raises(ValueError, match=r"platform is cpu.*implementation=None"):
        lt.gemm(ones(4, 8), ones(8, 5), implementation="cublaslt")


@pytest.mark.parametrize(
    "dimensions",
    [((1,), (0,)), (((1,), (0,)),), (((1,),), ((), ())), (((1.7,), (0,)), ((), ())), "ab", None],
    ids=str,
)
def test_malformed_dimension_numbers(dimensions):
    with pytest.raises(TypeError, match=r"dimension_numbers is .*integer axes"):
        lt.dot_general(ones(4, 4), ones(4, 4), dimensions)


def test_an_int8_mlp_with_an_int32_hidden_layer():
    x = ones(4, 4, dtype=I8)
    with pytest.raises(TypeError, match=r"x @ w1 is int32.*bias or an activation"):
        lt.mlp(x, x, None, x, None, activation=None)


LONG = 2**31
VECTORS = (((0,), (0,)), ((), ()))


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (jax.grad(lambda w, x: lt.gemm(x, w).sum()), [(8, 8), (LONG, 8)], BF16),
        (lt.gemm, [(8, LONG), (LONG, 8)], BF16),
        (lt.linear, [(8, 8), (8, LONG + 8)], BF16),
        (lt.gemm, [(LONG, 2, 2), (LONG, 2, 2)], I8),
        (jax.vmap(lt.gemm, (None, 0)), [(2, 2), (LONG, 2)], BF16),
        (lambda x, w: lt.linear(x, w, recipe="fp8_row"), [(LONG, 8), (8, 8)], BF16),
        (lambda x, y: lt.dot_general(x, y, VECTORS), [(LONG,), (LONG,)], I32),
        (lt.quantize, [(LONG,)], BF16),
    ],
)
def test_an_axis_past_the_limit_is_refused_while_tracing(function, shapes, dtype):
    with pytest.raises(ValueError, match=r"limit of 2\*\*31 - 1"):
        jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))


@pytest.mark.parametrize(
    "operation",
    [
        lambda q: q * 2,
        lambda q: 2 * q,
        lambda q: q + q,
        lambda q: q @ jnp.ones((4, 4)),
        lambda q: ones(4, 4) * q,
        lambda q: ones(4, 4) @ q,
        lambda q: jnp.ones((4, 4)) @ q,
        lambda q: jnp.dot(ones(4, 4), q),
        jnp.asarray,
    ],
)
def test_a_quantized_has_no_arithmetic(operation):
    with pytest.raises(TypeError, match=r"Quantized is not an array.*dequantize"):
        operation(lt.quantize(ones(4, 4)))


def test_a_served_kernel_in_a_stock_layer_names_the_cause():
    x, dense = ones(2, 16), nn.Dense(16)
    served = linen.quantize_weights(dense.init(jax.random.key(0), x), "fp8_row")
    with pytest.raises(TypeError, match=r"Quantized is not an array.*substitute"):
        dense.apply(served, x)


@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_row", "fp8_block"])
@pytest.mark.parametrize("side", [0, 1])
def test_transposing_a_recipe_says_that_it_is_not_linear(recipe, side):
    x = ones(16, 16)

    def layer(operand):
        return lt.linear(*[operand, x][:: 1 - 2 * side], recipe=recipe)

    with pytest.raises(TypeError, match=r"not linear.*recipe.*jax\.vjp"):
        jax.linear_transpose(layer, x)(x)
