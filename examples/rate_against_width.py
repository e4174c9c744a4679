"""How the best rate moves with a network's width, on the digits, in one call.

`python -m examples.rate_against_width PICTURE.png` draws a rate curve for each width.
"""

import sys

import numpy as np

import jaxdescent as jd
from jaxdescent.problems import ready


def main(widths=(8, 32, 128, 512), epochs=10):
    problem = ready.digits_mlp()  # its params are a function `(key, width) -> params`
    return jd.sweep(
        **problem | {"epochs": epochs},
        learning_rates=np.geomspace(1e-4, 1, 25),
        grid={"width": widths},
        seeds=3,
    )


if __name__ == "__main__":
    result = main()
    print(result)
    result.plot().figure.savefig(sys.argv[1] if sys.argv[1:] else "widths.png", dpi=110)
