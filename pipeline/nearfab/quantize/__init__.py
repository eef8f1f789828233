"""From a float network to one of few bits. Only `aware` imports TensorFlow."""
