"""Five optimizers at three batch sizes on digits, each tuned: `python -m benchmarks.variants`."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import jaxdescent as jd
from jaxdescent.problems.ready import digits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("variants.png"))
    options = parser.parse_args()
    problem = digits()
    table = jd.compare(
        *(problem[name] for name in ("loss", "params", "data")),
        validation=problem["validation"],
        optimizers=["sgd", "momentum", "adagrad", "rmsprop", "adam"],
        batch_sizes=[None, 32, 1],
        epochs=10,
    )
    print(table)
    figure = Figure(layout="constrained")
    table.plot(ax=figure.subplots())
    figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
