"""What the user asks of a conversion, from flags or from a TOML file."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict

from onnx_amp.documents import parse_document
from onnx_amp.errors import InputError
from onnx_amp.files import StrPath, read_toml
from onnx_amp.plan import Plan
from onnx_amp.precision import IO, Level, Precision, Target

Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)]


class Policy(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    version: Literal[1] = 1
    precision: Annotated[Precision, BeforeValidator(Precision.parse)] = Precision.FP16
    level: Annotated[Level, BeforeValidator(Level.parse)] = Level.O1
    target: Annotated[Target, BeforeValidator(Target.parse)] = Target.TENSORRT
    io: Annotated[IO, BeforeValidator(IO.parse)] = IO.KEEP
    weights_only: bool = False
    keep_ops: Patterns = ()
    keep_nodes: Patterns = ()
    lower_ops: Patterns = ()
    lower_nodes: Patterns = ()

    @classmethod
    def assemble(cls, file: StrPath | None, **options: str | bool | Iterable[str] | None) -> Self:
        """The file's policy, then the options that are not None: lists add to it, the others replace."""
        settings: dict[str, Any] = {}
        if file is not None:
            settings = parse_document(cls, read_toml(file), file).model_dump(exclude_unset=True)
        for key, given in options.items():
            if given is not None and key.endswith(("_ops", "_nodes")):
                added = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
                settings[key] = (*settings.get(key, ()), *added)
            elif given is not None:
                settings[key] = given
        policy = parse_document(cls, settings, "Options")
        if policy.weights_only and policy.io is IO.LOW:
            raise InputError("--weights-only computes in FP32, so it cannot be combined with --io low.")
        return policy

    def replaying(self, plan: Plan) -> "Policy":
        """The policy that `plan` was made with, as far as applying it needs. Options may repeat it, not change it."""
        fixed = Policy(precision=plan.precision, target=plan.target, io=plan.io, weights_only=plan.weights_only)
        for key in sorted(self.model_fields_set):
            if getattr(self, key) != getattr(fixed, key):
                raise InputError(f"--{key.replace('_', '-')} cannot change a plan that is replayed. Edit the plan.")
        return fixed
