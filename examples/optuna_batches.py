"""Optuna proposes a batch of trials, and one sweep runs them all.

`python -m examples.optuna_batches`
"""

import numpy as np
import optuna
import pandas as pd
from optuna.distributions import FloatDistribution

import jaxdescent as jd
from jaxdescent.problems import ready

SPACE = {
    "learning_rate": FloatDistribution(1e-4, 1, log=True),
    "weight_decay": FloatDistribution(1e-4, 1, log=True),
    "b1": FloatDistribution(0.5, 0.99),
}


def main(batches=6, size=16, epochs=30):
    problem = ready.digits() | {"epochs": epochs, "optimizer": jd.adamw}
    # With a constant liar, the trials of one batch keep away from each other.
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True))
    for _ in range(batches):
        asked = [study.ask(SPACE) for _ in range(size)]
        result = jd.sweep(**problem, trials=pd.DataFrame(trial.params for trial in asked), seeds=2)
        for trial, loss in zip(asked, np.mean(result.validation_loss, axis=1), strict=True):
            study.tell(trial, loss)
    return study


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    best = main().best_trial
    print(f"validation loss {best.value:.4f} at {best.params}")
