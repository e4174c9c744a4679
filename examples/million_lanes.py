"""A million runs in one sweep: 1,024 rates by 1,024 momenta, on Rosenbrock's valley.

`python -m examples.million_lanes PICTURE.png` draws which of them got to the bottom.
"""

import sys

import numpy as np

import jaxdescent as jd


def valley(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def main(side=1024):
    return jd.sweep(
        valley,
        np.array([-1.2, 1.0]),
        optimizer=jd.momentum,
        learning_rates=np.geomspace(1e-5, 1e-2, side),
        grid={"momentum": np.linspace(0, 0.999, side)},
        steps=300,
    )


if __name__ == "__main__":
    result = main()
    print(result)
    result.plot("heatmap").figure.savefig(sys.argv[1] if sys.argv[1:] else "million.png", dpi=110)
