"""What differs between Keras's backends: devices, gradients and compiled loops.

Each module has `device_name`, `forward` and `Trainer`. `backend` is the one that Keras runs on.
"""

from importlib import import_module

import keras

backend = import_module(f"{__name__}.{keras.backend.backend()}")
