"""`Scaled`: labelled data with its scale, which is how products pass 8-bit operands around."""

import dataclasses

import numpy as np
from jax import lax

from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import Labelled, Size, label_sizes
from jax_ltgemm._core.dtypes import at_least_f32
from jax_ltgemm._core.problem import Operands
from jax_ltgemm._sharding import meshes


@dataclasses.dataclass(frozen=True)
class Scaled:
    """Stands for `data * scale`, or for `data` if there is no scale.

    Attributes:
        source: What was quantised to make both, if a product may take that in their place.
    """

    data: Labelled
    scale: Labelled | None = None
    source: Labelled | None = None

    def as_operands(self, name: str) -> Operands:
        parts = {name: self.data, f"{name}_scale": self.scale, f"{name}_source": self.source}
        return {key: part for key, part in parts.items() if part}

    @staticmethod
    def from_operands(operands: Operands, name: str) -> "Scaled":
        return Scaled(operands[name], operands.get(f"{name}_scale"))

    def unpadded(self, label: str, length: Size) -> "Scaled":
        """Slices the data's axis with this label to `length`, which removes any padding."""
        if self.data.length(label) == length:
            return self
        sliced = lax.slice_in_dim(self.data.array, 0, length, axis=self.data.axes.index(label))
        return Scaled(self.data.with_array(sliced), self.scale)

    def dequantize(self, dtype: np.dtype) -> Labelled:
        data = self.data
        if self.scale:
            sizes = label_sizes([(data.axes, data.array.shape)])
            scale = meshes.shard_like(self.scale, data)
            data = reference.apply_scale(data, scale, at_least_f32(dtype), sizes)
        return data.with_array(data.array.astype(dtype))
