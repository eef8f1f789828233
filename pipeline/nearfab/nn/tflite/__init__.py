"""TensorFlow Lite models: as Networks, and as their own interpreter runs them."""
