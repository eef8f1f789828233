"""Training, freezing and quantization: the only importer of TensorFlow and JAX."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# The libraries read these once, on import.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Small convs train three times as fast.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@contextmanager
def keras_backend() -> Iterator[None]:
    """A Keras that is first imported in here runs on TensorFlow, unless JAX was asked for.

    The caller's KERAS_BACKEND is put back afterwards.
    """
    asked = os.environ.get("KERAS_BACKEND")
    os.environ["KERAS_BACKEND"] = "jax" if asked == "jax" else "tensorflow"
    try:
        yield
    finally:
        if asked is None:
            del os.environ["KERAS_BACKEND"]
        else:
            os.environ["KERAS_BACKEND"] = asked
