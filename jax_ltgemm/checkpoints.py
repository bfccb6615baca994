"""Loads and saves Hugging Face checkpoints, with their quantised weights kept in 4 or 8 bits."""

try:
    import safetensors  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f'jax_ltgemm.checkpoints needs {error.name}: pip install "jax_ltgemm[checkpoints]"'
    ) from error

from jax_ltgemm._checkpoints.load import load
from jax_ltgemm._checkpoints.save import save

__all__ = ["load", "save"]
