"""Five optimizers, each with all its settings tuned on an equal budget, as a paper's table.

`python -m examples.five_optimizers PICTURE.png` prints the table and draws the winners' curves.
"""

import sys

import optax
from scipy.stats import loguniform, uniform

import jaxdescent as jd
from jaxdescent.problems import ready

OPTIMIZERS = [optax.sgd, optax.rmsprop, optax.adam, optax.adamw, optax.lion]
SPACE = {  # each optimizer tunes those that it names
    "momentum": uniform(0, 0.99),
    "decay": uniform(0.5, 0.499),
    "b1": uniform(0.5, 0.49),
    "b2": uniform(0.9, 0.099),
    "weight_decay": loguniform(1e-4, 1),
}


def main(problem=ready.digits_mlp, epochs=20, **options):
    arguments = problem() | {"epochs": epochs, "schedule": "cosine"}
    return jd.compare(**arguments, optimizers=OPTIMIZERS, space=SPACE, **options)


if __name__ == "__main__":
    table = main()
    print(table, table.to_latex(), sep="\n\n")
    table.plot("curves").figure.savefig(sys.argv[1] if sys.argv[1:] else "five.png", dpi=110)
