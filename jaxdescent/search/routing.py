"""Who gets each setting: whoever names it."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from jaxdescent.search.trials import Trials
from jaxdescent.trace.config import SETTABLE, Config
from jaxdescent.trace.optimizers import Factory
from jaxdescent.trace.signatures import requests, settings_named_by
from jaxdescent.trace.start import is_drawn

_OURS_TO_GIVE = {"key", "training", "state"}


def named_by_loss(config: Config) -> set[str]:
    return requests(config.loss, config.data.count > 0) - _OURS_TO_GIVE


def named_by_params(config: Config) -> set[str]:
    return settings_named_by(config.params) if is_drawn(config.params) else set()


def _schedules(config: Config, values: Mapping[str, list[Any]]) -> list[Any]:
    return values["schedule"] if "schedule" in config.varied else [config.schedule]


def named_by_others(config: Config, values: Mapping[str, list[Any]]) -> set[str]:
    """By all but the optimizer."""
    of_metrics = (requests(metric, config.data.count > 0) for metric in config.metrics.values())
    of_schedules = map(settings_named_by, _schedules(config, values))
    named = named_by_loss(config) | named_by_params(config) | config.varied
    named |= settings_named_by(config.projection)
    return named.union(*of_metrics, *of_schedules) - _OURS_TO_GIVE


def left_open_by(factory: Factory) -> set[str]:
    """What it names, less what a `partial` has fixed."""
    source = factory.source
    return factory.names() - set(source.keywords if isinstance(source, functools.partial) else ())


def defaults_of(name: str, config: Config, factory: Factory) -> Iterator[Any]:
    """What each function that names this setting takes if it is not given."""
    functions: list[Any] = [
        factory.source,
        config.loss,
        config.params,
        config.schedule,
        config.projection,
    ]
    for function in functions:
        if name in settings_named_by(function):
            default = inspect.signature(function).parameters[name].default
            yield from [] if default is inspect.Parameter.empty else [default]


def routed(config: Config, factory: Factory, trials: Trials) -> Factory:
    """The factory, told which settings are its own."""
    of_others, of_optimizer = named_by_others(config, trials.values), factory.names()
    known = of_others | of_optimizer
    listed = known | ({"learning_rate"} if trials.argument in ("space", "trials") else set())
    for name in trials.values:
        has = f"{trials.argument} has {name!r}"
        if name in of_optimizer and name in named_by_loss(config):
            raise ValueError(
                f"{has}, which both the loss and the optimizer take; rename the loss's"
            )
        if name in of_optimizer and name in settings_named_by(config.projection):
            raise ValueError(f"{has}, which both projection and the optimizer take; rename one")
        if name in SETTABLE and name not in known:
            if name in ("epochs", "batch_size") and not config.data.count:
                raise ValueError(f"{has}, but there is no data; pass data, or leave it out")
            rival = name if getattr(config, name) is not None else "epochs or steps"
            raise ValueError(f"{has}, and {rival} was given as an argument too; leave one out")
        if name == "learning_rate" or not (name in known or factory.takes_any_name()):
            raise ValueError(
                f"{has}, which neither the loss nor the optimizer takes, nor a metric, the params "
                f"function, the schedule or the projection; they take "
                f"{', '.join(sorted(listed)) or 'no others'}"
            )
    return dataclasses.replace(
        factory, axes=frozenset(trials.values.keys() - (of_others - of_optimizer))
    )
