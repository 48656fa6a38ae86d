"""Settles what the planner is asked for, from a policy file, the options and any plan that is replayed."""

from pathlib import Path
from typing import Literal

from pydantic import ConfigDict

from onnx_amp.errors import InputError
from onnx_amp.files import read_toml
from onnx_amp.formats.plan import Plan, plan_from
from onnx_amp.options.choices import IO, Target
from onnx_amp.options.declared import ConvertTable, Policy
from onnx_amp.options.documents import UserModel, parse_document, read_options
from onnx_amp.options.tables import OptionError


class _PolicyFile(UserModel):
    model_config = ConfigDict(extra="allow")  # the options

    version: Literal[1] = 1


def settle_policy(options: ConvertTable) -> tuple[Policy, Plan | None]:
    """Returns the file's policy with the options on top, and the plan to replay."""
    policy = read_policy(options.policy) if options.policy else Policy()
    policy = policy.updated(**Policy.among(options.given).given)
    if policy.computes_in_fp32 and policy.io is not IO.KEEP:
        raise InputError("--weights-only computes in FP32, so it cannot be combined with --io low, or with names.")
    if (scheme := policy.scheme) and scheme.is_for_weights and not scheme.is_integer:
        raise InputError(f"--weights-only has no kernels in {policy.precision}. Choose int8 or int4.")
    if scheme and not scheme.is_for_weights and policy.target is not Target.TENSORRT:
        raise InputError(
            f"--precision {policy.precision} is for TensorRT. For another --target, choose int4, or int8 with "
            "--weights-only."
        )
    if (plan := plan_from(options.plan)) is None:
        return policy, None
    weights_only = plan.weights_only or bool(plan.scheme and plan.scheme.is_for_weights)
    fixed = Policy(precision=plan.asked_for, target=plan.target, io=plan.io, weights_only=weights_only)
    for name, value in policy.given.items():
        if value != getattr(fixed, name):
            raise InputError(f"{Policy.declared()[name].flag} cannot change a plan that is replayed. Edit the plan.")
    return fixed, plan


def read_policy(path: Path) -> Policy:
    try:
        return read_options(Policy, parse_document(_PolicyFile, read_toml(path), path).model_extra)
    except OptionError as error:
        raise InputError(f"{path}: {error.in_table()}") from error
