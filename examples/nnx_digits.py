"""A Flax NNX convolutional net with BatchNorm and dropout, on scikit-learn's digits.

The model goes in as it is. Its statistics and dropout keys advance in each run, and evaluation
puts it in eval mode.
"""

import numpy as np
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxdescent as jd


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.out = nnx.Linear(8 * 8 * 16, 10, rngs=rngs)

    def __call__(self, pixels):
        x = nnx.relu(self.norm(self.conv(pixels.reshape(-1, 8, 8, 1))))
        return self.out(self.dropout(x.reshape(len(x), -1)))


def loss(model, batch):
    return jd.losses.softmax_cross_entropy(model(batch[0]), batch[1])


def accuracy(model, batch):
    return jd.losses.accuracy(model(batch[0]), batch[1])


def main():
    X, y = load_digits(return_X_y=True)
    X_train, X_held, y_train, y_held = train_test_split(X / 16, y, random_state=0, stratify=y)
    result = jd.sweep(
        loss,
        lambda key: Net(nnx.Rngs(key)),
        (X_train, y_train),
        validation=(X_held, y_held),
        metrics={"accuracy": accuracy},
        learning_rates=np.geomspace(1e-3, 3e-2, 4),
        schedule="cosine",
        batch_size=64,
        epochs=12,
    )
    print(result)
    return result


if __name__ == "__main__":
    main()
