"""Writes the .tflite files beside it, from models with random weights. Run it in this folder."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L


def picture():
    image = keras.Input((9, 8, 3))
    x = L.Conv2D(4, (3, 2), strides=(2, 1), padding="same", activation="relu6")(image)
    y = L.DepthwiseConv2D(3, depth_multiplier=2, activation="relu")(L.ZeroPadding2D(1)(x))
    x = L.ReLU()(L.Add()([x, L.BatchNormalization()(L.Conv2D(4, 1)(y))]))
    x = L.AveragePooling2D((1, 2))(L.MaxPooling2D(3, (1, 2), "same")(x))
    x = L.Dense(32, "relu")(L.Flatten()(x))
    return keras.Model(image, L.Dense(3, "softmax")(x))


def signal():
    layers = L.Conv1D(6, 3, padding="same"), L.LeakyReLU(0.25), L.GlobalAveragePooling1D()
    return keras.Sequential([keras.Input((12, 2)), *layers, L.Dense(5)])


def mobile():
    image = keras.Input((7, 6, 3))
    x = L.Conv2D(4, 3, padding="same", activation="hard_silu")(image)
    x = L.Concatenate()([L.AveragePooling2D(3, 1, "same")(x), L.Conv2D(4, 1, activation="tanh")(x)])
    gate = L.Conv2D(8, 1, activation="hard_sigmoid")(L.GlobalAveragePooling2D(keepdims=True)(x))
    x = L.Conv2D(4, 1, activation="silu")(L.Multiply()([x, gate]))
    return keras.Model(image, L.Dense(3, "sigmoid")(L.Flatten()(x)))


def write(name, make, form, low=0.0, high=1.0):
    random, model = np.random.default_rng(0), make()
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, 1.6 / np.sqrt(np.prod(weight.shape[:-1]) + 9), weight.shape))
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if form != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if form == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if form in ("int8", "uint8"):
        samples = random.uniform(low, high, (200, 1, *model.inputs[0].shape[1:])).astype("f")
        converter.representative_dataset = lambda: ([sample] for sample in samples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = getattr(tf, form)
    Path(f"{name}_{form}.tflite").write_bytes(converter.convert())


for form in ("float", "float16", "weights", "int8", "uint8"):
    write("picture", picture, form)
for form in ("float", "int8"):
    write("signal", signal, form, -40, 15)
    write("mobile", mobile, form, -4, 4)
