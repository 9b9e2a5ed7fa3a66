"""Kumar et al.'s networks in Keras, written from the layer lists of their released models."""

import keras
import tensorflow as tf
from keras import layers

BAND_COUNT = 257
CLIP_FRAMES = 375
EMBEDDING_SIZE = 50
RIDGE = 1e-4


def build_dcrnn(band_count: int = BAND_COUNT, frame_count: int = CLIP_FRAMES, dropout: float = 0.0) -> keras.Model:
    """Build the release's DCRNN with 8, 16 and 8 filters, 8 GRU units, and dropout on the GRU's input, as in ours."""
    model = keras.Sequential([keras.Input((band_count, frame_count, 1))])
    for filters, activation in ((8, None), (16, "relu"), (8, "relu")):
        model.add(layers.Conv2D(filters, 3, padding="same", activation=activation))
        model.add(layers.BatchNormalization())
        model.add(layers.ReLU())
        model.add(layers.MaxPooling2D((2, 1)))
    model.add(layers.Permute((2, 1, 3)))
    model.add(layers.Reshape((frame_count, -1)))
    model.add(layers.Dropout(dropout))
    model.add(layers.Bidirectional(layers.GRU(8, return_sequences=True), merge_mode="mul"))
    model.add(layers.Dense(1, activation="sigmoid"))
    model.compile(keras.optimizers.Adam(), "binary_crossentropy")
    return model


def build_encoders() -> keras.Model:
    """Build both views' encoders, with concatenated outputs and the release's loss and optimizer."""
    inputs = [keras.Input((CLIP_FRAMES, BAND_COUNT)) for _ in range(2)]
    outputs = []
    for x in inputs:
        for index, filters in enumerate((128, 128, 128, EMBEDDING_SIZE)):
            x = layers.Conv1D(filters, 3, padding="same", activation="relu" if index else None)(x)
            x = layers.ReLU()(layers.BatchNormalization(axis=1)(x))
        outputs.append(x)
    model = keras.Model(inputs, layers.Concatenate()(outputs))
    optimizer = keras.optimizers.SGD(1e-4, momentum=0.9, nesterov=True)
    model.compile(optimizer, lambda _, embeddings: compute_correlation_loss(embeddings))
    return model


def compute_correlation_loss(embeddings: tf.Tensor) -> tf.Tensor:
    """Compute minus the Frobenius norm of T. As in the release, each view is centred with an m x m matrix."""
    views = tf.split(tf.transpose(tf.reshape(embeddings, (-1, 2 * EMBEDDING_SIZE))), 2)
    sample_count = tf.shape(views[0])[1]
    m = tf.cast(sample_count, tf.float32)
    h1, h2 = (h - h @ tf.ones((sample_count, sample_count)) / m for h in views)

    def compute_whitening_matrix(h: tf.Tensor) -> tf.Tensor:
        values, vectors = tf.linalg.eigh(h @ tf.transpose(h) / (m - 1) + RIDGE * tf.eye(EMBEDDING_SIZE))
        return vectors * values**-0.5 @ tf.transpose(vectors)

    cross_covariance = h1 @ tf.transpose(h2) / (m - 1)
    return -tf.norm(compute_whitening_matrix(h1) @ cross_covariance @ compute_whitening_matrix(h2))
