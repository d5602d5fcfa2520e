"""Saves models with Keras's results for some inputs, outside pytest's process: `python keras_models.py FOLDER`."""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers


def convolutional():
    return keras.Sequential(
        [
            keras.Input((17, 16, 3), name="image"),
            layers.Rescaling(0.5, -1),
            layers.Conv2D(8, 3, strides=2, padding="same"),
            layers.BatchNormalization(moving_mean_initializer="random_normal"),
            layers.ReLU(),
            layers.SeparableConv2D(8, 3, dilation_rate=2, padding="same", activation="hard_silu"),
            layers.Conv2DTranspose(4, 3, strides=2),
            layers.MaxPooling2D(),
            layers.GlobalAveragePooling2D(),
            layers.Dropout(0.5),
            layers.Dense(5, "softmax", name="classes"),
        ]
    )


def attention():
    """Its ports are not in alphabetical order."""
    tokens, context = keras.Input((None,), dtype="int32", name="tokens"), keras.Input((None, 16), name="context")
    x = layers.Embedding(9, 16)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
    x = layers.Dense(32, "gelu", name="hidden")(x + layers.MultiHeadAttention(2, 8)(x, context))
    return keras.Model([tokens, context], [layers.Dense(4, name="logits")(x), x])


def recurrent():
    return keras.Sequential(
        [
            keras.Input((None, 6), name="series"),
            layers.LSTM(8, return_sequences=True),
            layers.Bidirectional(layers.GRU(4)),
            layers.Dense(3, name="forecast"),
        ]
    )


def main(folder):
    keras.utils.set_random_seed(0)
    for make in (convolutional, attention, recurrent):
        model = make()
        model.save(folder / f"{make.__name__}.keras")
        feed = {
            x.name: np.random.uniform(0, 4, [3, *(size or 7 + n for size in x.shape[1:])]).astype(x.dtype)
            for n, x in enumerate(model.inputs)
        }
        results = model(list(feed.values()) if len(feed) > 1 else next(iter(feed.values())))
        np.savez(folder / f"{make.__name__}-inputs.npz", **feed)
        np.savez(folder / f"{make.__name__}-outputs.npz", *keras.tree.flatten(results))
        if make is convolutional:
            model.save(folder / "convolutional.h5")
            model.export(folder / "convolutional", verbose=False)
            model.save_weights(folder / "only.weights.h5")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
