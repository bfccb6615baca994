"""Frozen weights `[N, K]` of every kind that `checkpoints.save` writes, and a Llama of them."""

import functools
import hashlib

import jax.numpy as jnp
import numpy as np

import jax_ltgemm as lt
from tests.support.packed_oracle import random_codes

E4M3, E8M0 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu
# No float32 has this as its inverse.
FACTOR_WITH_NO_INVERSE = np.float32(0.029)


def _scales(rng, shape, largest_code, dtype=np.float32):
    """They bring the weights to about 0.2."""
    return (rng.uniform(0.2, 0.6, shape) / largest_code).astype(dtype)


def integers(rng, n, k, code_type, group_size, zeros=False, scale_type=np.float32):
    groups = (1 if group_size == -1 else -(-k // group_size), n)
    scale = _scales(rng, groups, 8 if "4" in code_type else 128, scale_type)
    zero = random_codes(rng, groups, code_type) if zeros else None
    codes = random_codes(rng, (k, n), code_type)
    return lt.Packed.from_codes(codes, scale, zero, group_size=group_size).T


def in_bytes(rng, n, k, dtype, block):
    """`block` is how many outputs and inputs share a scale, with -1 for all."""
    counts = [1 if x == -1 else -(-size // x) for size, x in zip((n, k), block, strict=True)]
    data = rng.integers(-128, 128, (n, k)).astype(np.float32).astype(dtype)
    return lt.Quantized(jnp.asarray(data), jnp.asarray(_scales(rng, counts, 128)))


def fp4(rng, n, k, factor=None):
    """NVFP4 if there is a factor, and otherwise MXFP4."""
    codes, size = random_codes(rng, (k, n), "float4_e2m1fn"), 16 if factor else 32
    groups = (-(-k // size), n)
    scale = rng.uniform(1, 4, groups).astype(E4M3) if factor else _scales(rng, groups, 6, E8M0)
    weight = lt.Packed.from_codes(codes, scale, group_size=size).T
    return weight._replace(factor=jnp.full((1, 1), factor, np.float32)) if factor else weight


def _kind(function, **options):
    return functools.partial(function, **options)


KINDS = {
    "uint4": _kind(integers, code_type="uint4", group_size=128, zeros=True),
    "int4": _kind(integers, code_type="int4", group_size=32, scale_type=jnp.bfloat16),
    "int4_zeros": _kind(integers, code_type="int4", group_size=16, zeros=True),
    "uint4_rows": _kind(integers, code_type="uint4", group_size=-1),
    "uint8": _kind(integers, code_type="uint8", group_size=64, zeros=True, scale_type=np.float16),
    "int8_groups": _kind(integers, code_type="int8", group_size=32),
    "int8_rows": _kind(in_bytes, dtype=np.int8, block=(1, -1)),
    "int8_blocks": _kind(in_bytes, dtype=np.int8, block=(128, 128)),
    "fp8_tensor": _kind(in_bytes, dtype=E4M3, block=(-1, -1)),
    "fp8_rows": _kind(in_bytes, dtype=E4M3, block=(1, -1)),
    "fp8_blocks": _kind(in_bytes, dtype=E4M3, block=(128, 128)),
    "mxfp4": _kind(fp4),
    "nvfp4": _kind(fp4, factor=2**-5),
    "nvfp4_float64": _kind(fp4, factor=FACTOR_WITH_NO_INVERSE),
}
FP8_GROUPS = _kind(in_bytes, dtype=E4M3, block=(1, 128))  # They must be whole.


def random_llama(kinds, width=32, hidden=160, **settings):
    """Weights and their config.json. The 14 projections take these kinds in turn."""
    rng, head_size = np.random.default_rng(0), width // 4
    config = {
        **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-6},
        **{"vocab_size": 32, "hidden_size": width, "intermediate_size": hidden},
        **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"tie_word_embeddings": True, "eos_token_id": None},
    }
    shapes = {f"self_attn.{x}_proj": (width, width) for x in "qo"}
    shapes |= {f"self_attn.{x}_proj": (2 * head_size, width) for x in "kv"}
    shapes |= {f"mlp.{x}_proj": (hidden, width) for x in ("gate", "up")}
    shapes |= {"mlp.down_proj": (width, hidden)}
    modules = {f"model.layers.{i}.{name}": x for i in range(2) for name, x in shapes.items()}
    params = {
        f"{module}.weight": kinds[index % len(kinds)](rng, *shape)
        for index, (module, shape) in enumerate(modules.items())
    }
    norms = [f"layers.{i}.{x}_layernorm" for i in range(2) for x in ("input", "post_attention")]
    for norm in ("norm", *norms):
        params[f"model.{norm}.weight"] = rng.uniform(0.2, 0.6, width).astype(jnp.bfloat16)
    params["model.embed_tokens.weight"] = rng.normal(size=(32, width)).astype(jnp.bfloat16)
    return params, config | settings


def values_of(weight):
    return np.asarray(weight.astype(np.float32))


def digest_of(weight):
    return hashlib.sha256(values_of(weight).tobytes()).hexdigest()
