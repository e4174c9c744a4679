"""Logs each run of a sweep to TensorBoard as it trains, and stops once one is good enough.

`python -m examples.tensorboard_log FOLDER`, and then `tensorboard --logdir FOLDER`.
"""

import sys
from contextlib import ExitStack, closing
from pathlib import Path

from tensorboard.summary import Writer

import jaxdescent as jd
from jaxdescent.problems import ready

RATES = 0.001, 0.003, 0.01


def main(folder):
    with ExitStack() as stack:
        writers = [
            stack.enter_context(closing(Writer(str(Path(folder, f"rate {rate}")))))
            for rate in RATES
        ]

        def log(sweep):
            for place, writer in enumerate(writers):
                for name, scores in sweep.scores.items():
                    writer.add_scalar(name, scores[place, 0], sweep.steps[place, 0])
                writer.flush()
            return sweep.metrics["accuracy"].max() > 0.95

        return jd.sweep(**ready.digits(), learning_rates=RATES, callback=log)


if __name__ == "__main__":
    print(main(sys.argv[1] if sys.argv[1:] else "logs"))
