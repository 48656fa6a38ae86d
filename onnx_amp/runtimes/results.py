"""What building, timing and looking at the machine give to a report."""

from collections import Counter
from typing import Literal

from pydantic import model_validator

from onnx_amp.checks import Record
from onnx_amp.formats.migrations import migrate_timing
from onnx_amp.options.choices import Compatibility, Flavor, Precision, PrecisionName

LEAST_CAPABILITY = {Precision.FP16: (5, 3), Precision.BF16: (8, 0)}


class Port(Record):
    """An input or output of an engine, which may differ from the model's: float64 becomes float32."""

    name: str
    dtype: str
    """As NumPy spells it, and "bfloat16"."""
    shape: list[int]
    """-1 is a dynamic dimension."""
    is_shape_tensor: bool = False
    axes: list[str | None] = []
    """The model's name for each dynamic dimension of an input. Empty when it names none."""


class ShapeRange(Record):
    """The shapes that one input may take; for a shape tensor, its values."""

    min: list[int]
    opt: list[int]
    max: list[int]


Profile = dict[str, ShapeRange]
"""By input; inputs of a fixed shape are left out."""


class Settings(Record):
    """The choices that shape an engine, other than its profile. None is TensorRT's own default."""

    workspace_mib: int | None = None
    optimization_level: int | None = None
    tf32: bool = False
    timing_cache: str | None = None
    plugins: list[str] = []
    hardware_compatibility: Compatibility = Compatibility.NONE
    compute_capabilities: list[str] = []


class Manifest(Record):
    """All that is needed to use an engine, or to explain why it cannot load, without opening it."""

    version: Literal[1] = 1
    flavor: Flavor
    tensorrt_version: str
    platform: str
    target: str
    """The GPUs that it runs on, in words."""
    compute_capabilities: list[str]
    """The same as figures, such as "8.9"; a trailing "+" takes in later ones."""
    precision: Precision
    eight_bit: PrecisionName | None = None
    source_sha256: str
    """Of the ONNX file and its external data."""
    engine_sha256: str
    settings: Settings
    profile: Profile
    """The first, by input; inputs of a fixed shape are left out."""
    other_profiles: list[Profile] = []
    """Profiles 1, 2 and so on."""
    inputs: list[Port]
    outputs: list[Port]

    @property
    def profiles(self) -> list[Profile]:
        return [self.profile, *self.other_profiles]

    @property
    def runtime(self) -> str:
        return f"{self.flavor.product} {self.tensorrt_version}"


class Kernel(Record):
    name: str
    kind: str
    precision: str
    """Of the floats that it reads, writes and stores: fp32, fp16, bf16, mixed, or none. Or int8 or fp8."""
    nodes: list[str]
    """The ONNX nodes that TensorRT says it came from."""
    accumulator: Precision | None = None
    """Where the name of its tactic shows it."""


class Unfused(Record):
    """An attention block that runs as separate kernels, which is slower and takes more memory."""

    node: str
    cause: str


class Narrowed(Record):
    """A node that the plan protects and the engine computes or stores in 16 bits."""

    node: str
    kernel: str
    evidence: str


class Audit(Record):
    origin: Literal["inspector", "build log"]
    kernels: list[Kernel]
    """Those of the first profile. A run uses the kernels of one profile only."""
    other_profiles: list[int] = []
    """How many kernels each further profile has."""
    fused_attention: int
    """In the first profile."""
    attention_blocks: int = 0
    """In the graph, if it has 16-bit tensors."""
    unfused: list[Unfused] = []
    weight_bytes: int | None
    activation_bytes: int | None
    confirmed: int = 0
    """Protected nodes whose kernel shows FP32."""
    opaque: list[str] = []
    """Protected nodes inside a kernel that shows only 16-bit edges: the type inside is not listed."""
    untraced: list[str] = []
    """Protected nodes that no kernel names: folded into constants, or fused and left out of the listing."""
    narrowed: list[Narrowed] = []
    quantised: int = 0
    """The plan's 8-bit layers that are in an 8-bit kernel."""
    not_quantised: list[str] = []

    @property
    def kernel_counts(self) -> list[int]:
        return [len(self.kernels), *self.other_profiles]

    @property
    def kernels_by_precision(self) -> dict[str, int]:
        return dict(Counter(kernel.precision for kernel in self.kernels).most_common())


class Engine(Record):
    manifest: Manifest
    audit: Audit | None
    """None when TensorRT's listing of kernels was not recognised."""
    size: int
    seconds: float
    trtexec: str
    """The command line that builds the same engine."""


class Timing(Record):
    """One model on one GPU. Latencies are of execution alone, with the inputs already on the device."""

    model: str
    runtime: str
    gpu: str = ""
    case: str = ""
    """The graph and the profile, where several were timed. Speed-ups are within a case."""
    precision: Precision | None
    shapes: dict[str, list[int]]
    iterations: int
    median_ms: float
    p95_ms: float
    throughput: float
    """Runs a second, back to back."""
    upload_ms: float
    download_ms: float
    speedup: float = 1.0
    """The first model's median over this one's."""

    _migrate = model_validator(mode="before")(migrate_timing)


class Gpu(Record):
    index: int
    """As CUDA counts, so after CUDA_VISIBLE_DEVICES."""
    name: str
    compute_capability: tuple[int, int]
    memory_bytes: int | None

    @property
    def capability(self) -> str:
        return "{}.{}".format(*self.compute_capability)

    def supports(self, precision: Precision) -> bool:
        return self.compute_capability >= LEAST_CAPABILITY.get(precision, (0, 0))


class Observation(Record):
    """One thing that `doctor` looked at."""

    topic: str
    ok: bool
    detail: str
    remedy: str | None = None


class Environment(Record):
    platform: str
    versions: dict[str, str]
    """Of Python and of the installed packages that matter."""
    driver: str | None
    gpus: list[Gpu]
    flavor: Flavor | None
    """The one that `build` would use."""
    findings: list[Observation]
