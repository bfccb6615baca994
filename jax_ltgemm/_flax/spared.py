"""Tells output heads, routers and low-rank adapters from other layers, by name and shape.

They lose the most accuracy in a few bits, so they keep their precision unless `where` picks them.
"""

import collections
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Path = tuple[Any, ...]

_VOCABULARY = 16384  # The fewest outputs that make a layer a head whatever its name.
_RANK = 256  # The highest rank of an adapter whose own name does not say that it is one.

# These match names as `_words` spells them.
_HEAD = re.compile(
    r"(^|_)(head|lmhead|lm_heads|classifier)(_(dense|linear|layer|proj|projection))?$|^score$"
    r"|(^|_)(logits?|unembed|unembedding|unembedder|embed_out)(_|$)"
)
_ROUTER = re.compile(r"(^|_)(router|routing)(_|$)")
_GATE = re.compile(r"^((moe|expert|shared_expert|top_k|w)_)?(gate|gating)(_net|_network)?$|^wg$")
_MOE = re.compile(r"(^|_)(moe|mixture)(_|$)")
_ADAPTER = re.compile(r"(^|_)(q?lora|dora|adapters?|low_rank)(_|$)")
_FACTOR = re.compile(r"(^|_)(lora|dora|adapter)_?(a|b|down|up|in|out)(_proj)?$")
_HIDDEN = re.compile(r"(^|_)(mlp|ffn?|feed_?forward|up|gate|gating|wi|qkv|attn|attention)(_|$)")
_UNNAMED = re.compile(r"^(dense|dense_general|einsum|linear|layers)$")


class Matrix(NamedTuple):
    """The number of a layer's inputs and of its outputs."""

    k: int
    n: int


class Judge:
    """Judges each layer by its path, its matrix and those of the other layers in its module."""

    def __init__(self, matrices: Mapping[Path, Matrix]) -> None:
        self.matrices = matrices
        self._modules = collections.defaultdict[Path, list[Path]](list)
        for path in matrices:
            self._modules[path[:-1]].append(path)

    def spares(self, path: Path, matrix: Matrix, may_be_adapter: bool = True) -> bool:
        if not path or not all(isinstance(size, int) for size in matrix):
            return False  # A lone layer is no part of a model, and an export's sizes are symbolic.
        *_, parent, name = "", "", *(_words(each) for each in path if not _is_index(each))
        others = [self.matrices[each] for each in self._modules[path[:-1]] if each != path]
        # An MLP's hidden layer feeds another, and a gate or a query has a twin of its shape.
        feeds_another = any(other.k == matrix.n for other in others)
        is_last = not feeds_another and matrix not in others
        # A head or a router may be a module of several layers, whose last one makes the logits.
        names = (name, parent) if is_last else (name,)
        if any(_HEAD.search(each) or _ROUTER.search(each) for each in names):
            return True
        if is_last and _is_unnamed_router(parent, name, matrix):
            return True
        feeds_gate = any(2 * other.k == matrix.n for other in others)
        is_hidden = feeds_another or feeds_gate or _HIDDEN.search(name) or _HIDDEN.search(parent)
        if matrix.n >= _VOCABULARY and matrix.n > matrix.k and not is_hidden:
            return True
        return may_be_adapter and _is_adapter(parent, name, matrix)


def _is_unnamed_router(parent: str, name: str, matrix: Matrix) -> bool:
    if _GATE.search(name):
        return matrix.n < matrix.k or bool(_MOE.search(parent))
    is_narrow = 4 * matrix.n <= matrix.k
    return is_narrow and bool(
        _UNNAMED.search(name) and (_GATE.search(parent) or _MOE.search(parent))
    )


def _is_adapter(parent: str, name: str, matrix: Matrix) -> bool:
    """A module that is named for its adapter may also hold the full-rank layer that it adapts."""
    if _FACTOR.search(name) or _FACTOR.search(parent):
        return True
    if name.startswith("base"):
        return False
    is_low_rank = min(matrix) <= _RANK and 4 * min(matrix) < max(matrix)
    is_only_adapter = bool(_ADAPTER.fullmatch(parent)) and matrix.k != matrix.n
    return is_only_adapter or (is_low_rank and bool(_ADAPTER.search(f"{parent}_{name}")))


def _is_index(key: Any) -> bool:
    return isinstance(key, int) or str(key).isdigit()


def _words(name: Any) -> str:
    """`"LoRADense_0"` becomes `"lora_dense"`."""
    name = re.sub("LoRA|DoRA|MoE", lambda match: match[0].capitalize(), str(name))
    return "_".join(re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
