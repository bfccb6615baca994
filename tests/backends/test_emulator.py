"""Whether the emulator and cuBLASLt accept the same calls. `pytest -rP` shows where they differ."""

import collections
import functools
import traceback

import numpy as np
import pytest

import jax_ltgemm as lt
from jax_ltgemm._backends import devices
from jax_ltgemm._backends.cublaslt.call import Call, scale_shape
from tests.support import emulated_cublaslt
from tests.support.lowered import lower, spec
from tests.support.oracle import BF16, C64, C128, E4M3, E5M2, F16, F32, F64, I8, I32
from tests.support.random_products import draw_product
from tests.support.seeded import Draw

TYPES = [F64, F32, BF16, F16, C64, C128, E4M3, E5M2, I8, I32]
SIZES = [1, 2, 4, 8, 16, 17, 18, 20, 24, 128, 8193, 65537]
MODES = ["scalar", "vector", "1x128", "128x128"]
# The values that each trait of a call may be changed to. `None` leaves a buffer out.
CHANGES = {
    "m": SIZES,
    "n": SIZES,
    "k": SIZES,
    "looped": [1, 3],
    "strided": [1, 3],
    "transposed": [(False, False), (False, True), (True, False), (True, True)],
    "x": TYPES,
    "w": TYPES,
    "d": TYPES,
    "c": [None, F32, BF16, F16, F64, E4M3, I32],
    "bias": [None, F32, BF16, F16, F64, C64, I32],
    "compute": ["16F", "32F", "32F_FAST_16F", "32F_FAST_16BF", "32F_FAST_TF32", "64F", "32I"],
    "fast_accumulation": [False, True],
    "activation": ["", "relu", "gelu", "gelu_aux", "dgelu"],
    "modes": [(x, w) for x in MODES for w in MODES],
    "x_scale": [None, F32],
    "w_scale": [None, F32],
    "d_scale": [None, F32],
    "amax": [None, F32],
    "alpha": [None, F32],
}
STEPS = 5


def traits_of(call):
    buffers = {**call.operands, **call.results}
    *batch, m, n = buffers["d"].shape
    strided = batch.pop(call.strided_axis) if call.strided_axis >= 0 else 1
    return {name: buffers[name].dtype if name in buffers else None for name in CHANGES} | {
        "m": m,
        "n": n,
        "k": buffers["x"].shape[-2 if call.x_transposed else -1],
        "looped": int(np.prod(batch)),
        "strided": strided,
        "transposed": (call.x_transposed, call.w_transposed),
        "compute": call.compute,
        "fast_accumulation": call.fast_accumulation,
        "activation": call.epilogue.removesuffix("bias").rstrip("_").replace("default", ""),
        "modes": (call.x_scale_mode, call.w_scale_mode),
    }


def call_with(traits):
    """A call whose buffers agree with each other, so that it is cuBLASLt which judges it."""
    m, n, k, activation = (traits[name] for name in ("m", "n", "k", "activation"))
    (x_transposed, w_transposed), (x_mode, w_mode) = traits["transposed"], traits["modes"]
    dtypes = traits | {
        "beta": traits["alpha"],
        "aux": traits["d"] if activation in ("gelu_aux", "dgelu") else None,
        "bias": None if activation == "dgelu" else traits["bias"],
        "x_scale": traits["x_scale"] if x_mode == "scalar" else F32,
        "w_scale": traits["w_scale"] if w_mode == "scalar" else F32,
    }
    batched = {
        "x": (k, m) if x_transposed else (m, k),
        "w": (n, k) if w_transposed else (k, n),
        "bias": (1, n),
    } | dict.fromkeys(("c", "aux", "d"), (m, n))
    shared = {"x_scale": scale_shape(x_mode, m, k), "w_scale": scale_shape(w_mode, n, k)}
    shared |= dict.fromkeys(("d_scale", "alpha", "beta", "amax"), (1, 1))
    shapes = {name: (traits["looped"], traits["strided"], *each) for name, each in batched.items()}
    shapes |= {name: (1, 1, *each) for name, each in shared.items()}
    buffers = {
        name: spec(s, dtypes[name]) for name, s in shapes.items() if dtypes[name] is not None
    }
    results = {name: buffers.pop(name) for name in ("d", "amax") if name in buffers}
    return Call(
        operands=buffers,
        results=results,
        x_transposed=x_transposed,
        w_transposed=w_transposed,
        compute=traits["compute"],
        fast_accumulation=traits["fast_accumulation"],
        epilogue="_".join(filter(None, [activation, "bias" * ("bias" in buffers)])) or "default",
        x_scale_mode=x_mode,
        w_scale_mode=w_mode,
        scalars=np.array([1, 0], F32),
        in_place=False,
        strided_axis=1,
        max_rows=2**30,
        tuning=lt.Tuning(),
        may_time=False,
    )


def planned_call(product):
    """The call that the emulator would get. It knows of no tuning, so this has the default."""
    gemm = functools.partial(lt.gemm, implementation="cublaslt")
    with product.context():
        function = product.function(gemm, tuning=lt.Tuning())
        return lower(function, product.specs, device=devices.ASSUMED_H100).call


def objection_of_the_emulator(call):
    try:
        emulated_cublaslt._refuse({**call.operands, **call.results}, call.attributes())
    except (AssertionError, KeyError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"line {frame.lineno}, {frame.line}"
    return None


def library_accepts(call):
    try:
        return bool(devices.current_device().query_workspaces(call))
    except RuntimeError:
        return False


class Survey:
    """The calls that only one side accepts: by the trait to blame, or by the emulator's rule."""

    def __init__(self):
        self.asked = 0
        self.only_emulator = collections.defaultdict(list)
        self.only_library = collections.defaultdict(list)

    def both_accept(self, call, origin):
        self.asked += 1
        objection, accepted = objection_of_the_emulator(call), library_accepts(call)
        if objection and accepted:
            self.only_library[objection].append((describe(call), origin))
        if not objection and not accepted:
            self.only_emulator[origin.partition("=")[0]].append((describe(call), origin))
        return accepted and not objection

    def explore(self, call, draw):
        """Walks among the calls that both accept, by changing one trait at a time."""
        traits = traits_of(call)
        if not self.both_accept(call, f"planned={call.epilogue}"):
            return
        if not self.both_accept(call_with(traits), "unbroadcast"):
            return
        for name in draw.sample(list(CHANGES), STEPS):
            value = draw.choice(CHANGES[name])
            if self.both_accept(call_with(traits | {name: value}), show(name, value)):
                traits[name] = value


def show(name, value):
    text = "/".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return f"{name}={text}".replace("float8_", "").replace("float", "f")


def describe(call):
    usual = {"looped=1", "strided=1", "transposed=False/False", "modes=scalar/scalar"}
    shown = (show(name, value) for name, value in traits_of(call).items() if value)
    return " ".join(each for each in shown if each not in usual)


def summarize(title, groups):
    """For each kind: how many, after which changes, and the simplest example."""
    lines = [title]
    for kind, cases in sorted(groups.items()):
        examples, origins = zip(*cases, strict=True)
        lines.append(f"  {kind}: {len(cases)} after {' '.join(sorted(set(origins)))}")
        lines.append(f"      {min(examples, key=len)}")
    return "\n".join(lines)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [each for each in TYPES if each != I32], ids=str)
def test_the_library_accepts_whatever_the_emulator_does(pytestconfig, dtype):
    survey = Survey()
    for seed in range(max(pytestconfig.getoption("problems"), 200)):
        product = draw_product(seed)
        if product.specs["b"].dtype == dtype:
            survey.explore(planned_call(product), Draw(f"changes {seed}"))
    assert survey.asked

    # The emulator also refuses what is known to be wrong or slow, so this way round is no failure.
    print(summarize(f"Of {survey.asked} calls, only the library accepts:", survey.only_library))
    if survey.only_emulator:
        pytest.fail(summarize("Only the emulator accepts:", survey.only_emulator), pytrace=False)
