"""Defines the records that building, timing and looking at the machine give to a report."""

from collections import Counter
from typing import Literal

from pydantic import model_validator

from onnx_amp.checks import Record
from onnx_amp.formats.migrations import migrate_timing
from onnx_amp.options.choices import Compatibility, Flavor, Precision, PrecisionName

LEAST_CAPABILITY = {Precision.FP16: (5, 3), Precision.BF16: (8, 0)}


class Port(Record):
    """Describes an input or output of an engine, which may differ from the model's: float64 becomes float32."""

    name: str
    dtype: str
    """Names the type as NumPy does, or as "bfloat16"."""
    shape: list[int]
    """-1 is a dynamic dimension."""
    is_shape_tensor: bool = False
    axes: list[str | None] = []
    """Gives the model's name for each dynamic dimension of an input. It is empty when the model names none."""


class ShapeRange(Record):
    """Bounds the shapes that one input may take, or the values of a shape tensor."""

    min: list[int]
    opt: list[int]
    max: list[int]

    @property
    def bounds(self) -> tuple[list[int], list[int], list[int]]:
        return self.min, self.opt, self.max

    def sizes_at(self, index: int) -> tuple[int, int, int]:
        """Returns the least, the usual and the greatest size of one dimension."""
        return self.min[index], self.opt[index], self.max[index]


Profile = dict[str, ShapeRange]
"""A profile has a range for each input, by name. Inputs of a fixed shape are left out."""


class Settings(Record):
    """Holds the choices that shape an engine, other than its profile. None is TensorRT's own default."""

    workspace_mib: int | None = None
    optimization_level: int | None = None
    tf32: bool = False
    timing_cache: str | None = None
    plugins: list[str] = []
    hardware_compatibility: Compatibility = Compatibility.NONE
    compute_capabilities: list[str] = []


class Manifest(Record):
    """Holds all that is needed to use an engine, or to explain why it cannot load, without opening it."""

    version: Literal[1] = 1
    flavor: Flavor
    tensorrt_version: str
    platform: str
    target: str
    """Names the GPUs that the engine runs on, in words."""
    compute_capabilities: list[str]
    """Gives the same GPUs as figures, such as "8.9". A trailing "+" takes in later ones."""
    precision: Precision
    eight_bit: PrecisionName | None = None
    source_sha256: str
    """Holds the hash of the ONNX file and its external data."""
    engine_sha256: str
    settings: Settings
    profile: Profile
    """Holds the first profile, by input. Inputs of a fixed shape are left out."""
    other_profiles: list[Profile] = []
    """Holds profiles 1, 2 and so on."""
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
    """Names the type of the floats that the kernel reads, writes and stores: fp32, fp16, bf16, mixed, or none.

    An 8-bit kernel has int8 or fp8.
    """
    nodes: list[str]
    """Lists the ONNX nodes that TensorRT says the kernel came from."""
    accumulator: Precision | None = None
    """Gives the accumulator's type, where the name of the kernel's tactic shows it."""


class Unfused(Record):
    """Names an attention block that runs as separate kernels, which is slower and takes more memory."""

    node: str
    cause: str


class Narrowed(Record):
    """Names a node that the plan protects and the engine computes or stores in 16 bits."""

    node: str
    kernel: str
    evidence: str


class Audit(Record):
    origin: Literal["inspector", "build log"]
    kernels: list[Kernel]
    """Lists the kernels of the first profile. A run uses the kernels of one profile only."""
    other_profiles: list[int] = []
    """Counts the kernels of each further profile."""
    fused_attention: int
    """Counts the fused attention kernels of the first profile."""
    attention_blocks: int = 0
    """Counts the attention blocks in the graph, if it has 16-bit tensors."""
    unfused: list[Unfused] = []
    weight_bytes: int | None
    activation_bytes: int | None
    moved_bytes: int = 0
    """Sums the floats that the first profile's kernels read and write in a run, without weights or dynamic sizes."""
    confirmed: int = 0
    """Counts the protected nodes whose kernel shows FP32."""
    opaque: list[str] = []
    """Lists the protected nodes inside a kernel that shows only 16-bit edges. The type inside is not listed."""
    untraced: list[str] = []
    """Lists the protected nodes that no kernel names. They were folded into constants, or fused and left out."""
    narrowed: list[Narrowed] = []
    quantised: int = 0
    """Counts the plan's 8-bit layers that are in an 8-bit kernel."""
    not_quantised: list[str] = []
    unpacked_inside: int = 0
    """Counts the products with packed weights that no kernel unpacks apart from them."""
    unpacked_apart: list[str] = []
    """Lists the products whose weights another kernel unpacks, whole, on every run."""

    @property
    def kernel_counts(self) -> list[int]:
        return [len(self.kernels), *self.other_profiles]

    @property
    def kernels_by_precision(self) -> dict[str, int]:
        return dict(Counter(kernel.precision for kernel in self.kernels).most_common())


class Footprint(Record):
    kernels: int
    weight_bytes: int | None
    moved_bytes: int


class BesideFp16(Record):
    """Holds an 8-bit engine's figures, and those of the same model in FP16."""

    own: Footprint
    fp16: Footprint
    shapes: dict[str, list[int]]
    """Both were built for these shapes of their dynamic inputs."""


class Engine(Record):
    manifest: Manifest
    audit: Audit | None
    """This is None when TensorRT's listing of kernels was not recognised."""
    size: int
    seconds: float
    trtexec: str
    """Holds the command line that builds the same engine."""
    beside_fp16: BesideFp16 | None = None


class Timing(Record):
    """Holds the times of one model on one GPU.

    Latencies are of execution alone, with the inputs already on the device.
    """

    model: str
    runtime: str
    gpu: str = ""
    case: str = ""
    """Names the graph and the profile, where several were timed. Speed-ups are within a case."""
    precision: Precision | None
    shapes: dict[str, list[int]]
    iterations: int
    median_ms: float
    p95_ms: float
    throughput: float
    """Counts the runs in a second, when they follow each other without a pause."""
    upload_ms: float
    download_ms: float
    speedup: float = 1.0
    """Gives the first model's median over this one's."""

    _migrate = model_validator(mode="before")(migrate_timing)


class Gpu(Record):
    index: int
    """Numbers the GPU as CUDA does, and so after CUDA_VISIBLE_DEVICES."""
    name: str
    compute_capability: tuple[int, int]
    memory_bytes: int | None

    @property
    def capability(self) -> str:
        return "{}.{}".format(*self.compute_capability)

    def supports(self, precision: Precision) -> bool:
        return self.compute_capability >= LEAST_CAPABILITY.get(precision, (0, 0))


class Observation(Record):
    """Records one thing that `doctor` looked at."""

    topic: str
    ok: bool
    detail: str
    remedy: str | None = None


class Environment(Record):
    platform: str
    versions: dict[str, str]
    """Gives the versions of Python and of the installed packages that matter."""
    driver: str | None
    gpus: list[Gpu]
    flavor: Flavor | None
    """Names the flavour that `build` would use."""
    findings: list[Observation]
