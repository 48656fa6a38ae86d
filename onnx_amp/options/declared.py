"""Declares every option once, with its type, default, check and help.

Flags, TOML tables and `run` take theirs from these classes. To add an option to `convert`, declare it in
`ConvertTable` and give the function a keyword of that name.
"""

import sys
from pathlib import Path
from typing import Any

from onnx_amp.formats.scheme import Granularity, Scheme
from onnx_amp.options import values as types
from onnx_amp.options.choices import (
    IO,
    Accumulate,
    Compatibility,
    Exporter,
    Flavor,
    Level,
    PrecisionName,
    Runtime,
    Target,
    TaskName,
)
from onnx_amp.options.tables import Option, Options
from onnx_amp.options.values import amount, choice, whole_number

_GLOBS = "Names or globs; repeat, or separate with commas."
_BUDGET = "Samples and budget"
_DURATION = amount("0 seconds or more", sys.float_info.max)


class Policy(Options):
    """Says what the planner is asked for. A policy file holds these options."""

    subject = "Precision"
    precision = Option(
        choice(PrecisionName), PrecisionName.FP16, "int8, fp8 and int4 need samples. fp32 widens a 16-bit model."
    )
    level = Option(choice(Level), Level.O1, "OD: the allow list. O1: its neighbours too. O2: all that is safe.")
    target = Option(choice(Target), Target.TENSORRT, "The runtime that it is meant for, or both.")
    keep_ops = Option(types.PATTERNS, [], f"Keep these op types in FP32. {_GLOBS}", "OP")
    keep_nodes = Option(types.PATTERNS, [], f"Keep these nodes or modules in FP32. {_GLOBS}", "NAME")
    lower_ops = Option(types.PATTERNS, [], f"Lower these op types. {_GLOBS}", "OP")
    lower_nodes = Option(types.PATTERNS, [], f"Lower these nodes or modules. {_GLOBS}", "NAME")
    io = Option(
        types.INPUTS_AND_OUTPUTS,
        IO.KEEP,
        "The inputs and outputs that take the precision too: low for all, keep for none, or names and globs.",
        "[keep|low|NAME,...]",
    )
    accumulate = Option(
        choice(Accumulate), Accumulate.AUTO, "Which FP16 products sum in FP32. auto: those that the budget needs."
    )
    weights_only = Option(
        types.SWITCH, False, "Narrow only the weights: to 16 bits, computing in FP32, or to int8, computing in FP16."
    )

    @property
    def scheme(self) -> Scheme | None:
        scheme = self.precision.scheme
        return scheme.per(Granularity.CHANNEL) if scheme and self.weights_only and not scheme.is_for_weights else scheme

    @property
    def computes_in_fp32(self) -> bool:
        return self.weights_only and not self.precision.scheme


class RolloutOptions(Options):
    """Says how a model is run over many steps."""

    subject = "Generators and streams"
    state = Option(
        types.STATES, [], "Feed this output back, and take the samples as steps. Globs pair up.", "OUTPUT=INPUT"
    )
    max_new_tokens = Option(whole_number("from 1 up", 1, 2**20), 32, "How far a folder's generator runs.", "N")


class ConvertTable(Policy, RolloutOptions):
    """Holds a recipe's [convert] table."""

    subject = "Plans and policies"
    policy = Option(types.FILE_READ, None, "The options above, from TOML.", "FILE")
    plan = Option(types.PLAN, None, "Replay a saved plan.", "FILE")
    save_plan = Option(
        types.FILE_WRITTEN, None, "Save each node's precision and reason, as JSON.", "FILE", replaces="plan"
    )
    input_range = Option(
        types.INPUT_RANGES,
        [],
        "What the proof against overflow may assume of an input. Repeatable.",
        "NAME=LOW:HIGH",
        subject=Policy.subject,
    )
    runtime = Option(choice(Runtime), Runtime.EMULATED, "What judges the result and the search.", subject=_BUDGET)
    time_limit = Option[float | None](
        amount("in seconds from 0 up"),
        None,
        "Stop the search early; the plan then depends on the machine's speed. With 0, nothing is searched.",
        "SECONDS",
        subject=_BUDGET,
    )
    baseline = Option(types.SWITCH, False, "Add a row for onnxconverter-common on the same samples.", subject=_BUDGET)


class BudgetTable(Options):
    """Holds a recipe's or a pipeline's [budget] table."""

    subject = _BUDGET
    task = Option[TaskName | None](
        choice(TaskName),
        None,
        "Judge as this task, such as object-detection; none compares element by element.  [default: recognised]",
        "NAME",
    )
    max_drift = Option[float | None](
        amount("a number from 0 up, such as 1e-2"),
        None,
        "Largest relative L2 error of any output. A task's limits grow and shrink with it.  "
        "[default: 1e-2 for fp16, 5e-2 for bf16; in 8 bits, the task's own limits, or else 2e-2]",
        "L2",
    )
    metric = Option(types.METRICS, [], "A further budget, such as 'top1>=0.99'. Repeatable.", "SPEC")
    stress = Option(types.SWITCH, False, "Hold the stress inputs to the budget, and not to 5 times it.")
    min_share = Option[float | None](
        amount("a fraction from 0 to 1, such as 0.9", 1),
        None,
        "Fail when less than this share of multiply-accumulates is in the precision, or lower.",
        "FRACTION",
    )


class ShapeOptions(Options):
    """Says which shapes an engine takes. A verdict covers the largest of them."""

    subject = "Shapes"
    shapes = Option(types.SHAPES, None, "One shape for each dynamic input: ids:4x64,mask:4x64.", "SPEC")
    min_shapes = Option(types.SHAPES, None, "The smallest shapes.", "SPEC")
    opt_shapes = Option(types.SHAPES, None, "The shapes to tune for.", "SPEC")
    max_shapes = Option(types.SHAPES, None, "The largest shapes.", "SPEC")
    profiles = Option(
        types.PROFILES,
        [],
        "Ranges by axis name: batch=1:4:8,past_sequence_length=0:128:1024. Repeat it for several profiles.",
        "AXIS=MIN:OPT:MAX",
        flag="--profile",
    )


class BuildTable(ShapeOptions):
    """Holds a recipe's [build] table."""

    subject = "Engine"
    flavor = Option(choice(Flavor), Flavor.AUTO, "auto takes TensorRT where it has a GPU, and otherwise TensorRT-RTX.")
    workspace = Option[int | None](
        whole_number("a positive number of MiB", 1, 2**40 - 1), None, "Limit a kernel's scratch memory.", "MIB"
    )
    optimization_level = Option[int | None](
        whole_number("0 to 5", 0, 5), None, "Higher levels search longer.  [default: 3]", "0-5"
    )
    tf32 = Option(types.SWITCH, False, "Let FP32 products round to TF32.")
    timing_cache = Option(types.FILE_WRITTEN, None, "Read and update this cache of kernel timings.", "FILE")
    plugins = Option(types.FILES_READ, [], "Load a plugin library. Repeatable.", "LIBRARY", flag="--plugin")
    hardware_compatibility = Option(
        choice(Compatibility), Compatibility.NONE, "TensorRT: the other GPUs that the engine must run on."
    )
    compute_capabilities = Option(
        types.CAPABILITIES, [], "TensorRT-RTX: a GPU to build for. Repeatable.", "8.9", flag="--compute-capability"
    )


class ExportOptions(Options):
    """Holds the options of `export`, which are also a recipe's [export] table."""

    input_names = Option(types.NAMES, None, "Names for the inputs, in order.", "A,B")
    output_names = Option(types.NAMES, None, "Names for the outputs, in order.", "A,B")
    # None makes the batch dynamic where the model allows it, and an empty table keeps every shape fixed.
    dynamic_axes = Option(
        types.AXES,
        None,
        "Dynamic axes, such as 'image:0=batch,2=height'. Repeatable.  [default: the batch]",
        "INPUT:AXES",
        flag="--dynamic",
    )
    fold_batchnorm = Option(
        types.SWITCH,
        False,
        "Merge BatchNorm into the Conv before it, in FP32.",
        flag="--fold-batchnorm/--keep-batchnorm",
    )
    # From opset 23, PyTorch writes the Attention operator, which TensorRT cannot build in FP32 or with an FP32
    # softmax. Up to 22 attention stays as MatMul and Softmax, which TensorRT fuses.
    opset = Option(whole_number("from 18 to 22", 18, 22), 20, "From 18 to 22.", "N")
    exporter = Option(choice(Exporter), Exporter.AUTO, "PyTorch's exporter. auto tries dynamo, then TorchScript.")
    task = Option(types.TEXT, None, "A hub model's task, in place of the one in its config.", "NAME")
    whole = Option(types.SWITCH, False, "Export a hub generator whole, with its cache, as a folder of graphs.")
    revision = Option(types.TEXT, None, "A hub branch, tag or commit.", "REF")
    trust_remote_code = Option(types.SWITCH, False, "Run the Python code in a hub repository.")
    weights = Option(types.TEXT, None, "The checkpoint for a paddle:ARCHITECTURE.", "timm:NAME")


class DataOption(Options):
    subject = _BUDGET
    data = Option[Any](
        types.SAMPLES, None, "Sample inputs: a file such as inputs.npz, a folder, or a built-in set.", "SAMPLES"
    )


class JsonOption(Options):
    subject = "Reports"
    json = Option(types.FILE_WRITTEN, None, "Write the report as JSON; - for standard output.", "FILE")


class PageOptions(JsonOption):
    markdown = Option(types.FILE_WRITTEN, None, "Write the report as Markdown.", "FILE")
    html = Option(types.FILE_WRITTEN, None, "Write the report as one self-contained web page.", "FILE")


class ReportOptions(PageOptions):
    junit = Option(types.FILE_WRITTEN, None, "Write JUnit XML, with a test case for each check.", "FILE")


class ConvertOptions(ConvertTable, DataOption, BudgetTable, ShapeOptions):
    NEED_SAMPLES = "max_drift", "metric", "stress", "task", "baseline"


class ValidateOptions(DataOption, BudgetTable, RolloutOptions, ShapeOptions):
    runtime = Option(choice(Runtime), Runtime.AUTO, "auto: TensorRT, else CUDA, else the emulator.")
    require_gpu = Option(types.SWITCH, False, "Exit 3 rather than emulate.")
    target = Policy.target
    baseline = ConvertTable.baseline


class DiagnoseOptions(DataOption):
    max_drift = BudgetTable.max_drift
    state = RolloutOptions.state


class InspectOptions(Options):
    plan = Option(types.PLAN, None, "Its plan, for the reasons.", "FILE")
    input_range = ConvertTable.input_range


class BuildOptions(BuildTable, DataOption):
    plan = Option(types.PLAN, None, "The conversion's plan. Fail if a node that it protects is narrowed.", "FILE")
    max_new_tokens = RolloutOptions.max_new_tokens


class BenchOptions(DataOption):
    shapes = BuildTable.shapes
    warmup = Option(_DURATION, 1.0, "Untimed runs first.", "SECONDS")
    duration = Option(_DURATION, 3.0, "Timed runs, for each model.", "SECONDS")


class PipelineOptions(Options):
    pipeline = Option(types.NAME_OR_PATH, Path("convert"), "convert, deploy, or a pipeline file of your own.", "NAME")
    out = Option(types.PATH, None, "Where the outputs go.  [default: build/MODEL]", "DIR")
    compare = Option(
        types.FILE_READ,
        None,
        "An earlier report.json. Say what changed, and fail if a score, drift, share, proof or speed got worse.",
        "REPORT",
    )
    allow_emulated = Option(types.SWITCH, False, "With no GPU, go ahead on the emulator's word, and say so.")
    show_samples = Option(
        types.SWITCH,
        True,
        "Whether the reports and the cache may hold pictures and words of the samples.",
        flag="--show-samples/--hide-samples",
    )
    cache = Option(types.SWITCH, True, "Reuse and store what the stages make.", flag="--cache/--no-cache")
    cache_dir = Option(types.PATH, None, "The cache.  [default: $ONNX_AMP_CACHE, or ~/.cache/onnx_amp]", "DIR")
    refresh = Option(types.SWITCH, False, "Run every stage again, and replace its cache entry.")


class RunOptions(PipelineOptions, ConvertOptions, BuildTable, ReportOptions):
    """Holds every option of `run`."""
