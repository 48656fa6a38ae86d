"""Reads the options of a conversion, before there is any model."""

from typing import NamedTuple

from onnx_amp.errors import InputError
from onnx_amp.formats.plan import Plan
from onnx_amp.metrics.budget import Budget
from onnx_amp.options.declared import ConvertOptions, Policy
from onnx_amp.planning.policy import settle_policy


class CheckedOptions(NamedTuple):
    policy: Policy
    replayed: Plan | None
    budget: Budget


def check_convert_options(options: ConvertOptions, *, has_samples: bool) -> CheckedOptions:
    """Reads the policy, the plan and the budget, and refuses options that contradict each other."""
    policy, replayed = settle_policy(options)
    if not has_samples and not options.changed().keys().isdisjoint(options.NEED_SAMPLES):
        *others, last = (options.declared()[name].flag for name in options.NEED_SAMPLES)
        raise InputError(f"{', '.join(others)} and {last} need samples to measure on: give --data.")
    if policy.precision.scheme and not (has_samples or replayed):
        raise InputError(
            f"--precision {policy.precision} needs samples, to measure each layer's range and error: give --data."
        )
    budget = Budget.parse(policy.precision, max_drift=options.max_drift, metric=options.metric, stress=options.stress)
    return CheckedOptions(policy, replayed, budget)
