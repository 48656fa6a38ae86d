"""Plans all the graphs of one model together, and makes converted copies of them from a plan."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import onnx_ir as ir

from onnx_amp import progress
from onnx_amp.analysis.assumptions import InputAssumptions, ranges_of_inputs
from onnx_amp.analysis.dataflow import Dataflow
from onnx_amp.analysis.induction import Induction
from onnx_amp.analysis.proof import Prover
from onnx_amp.errors import InputError
from onnx_amp.execution.driver import Driver
from onnx_amp.formats.plan import Decision, Plan, Rule
from onnx_amp.formats.scheme import Granularity
from onnx_amp.graph.constants import weights_fingerprint
from onnx_amp.graph.cost import count_macs
from onnx_amp.graph.interface import input_specs, output_specs
from onnx_amp.graph.links import named_ends
from onnx_amp.graph.model import LONE
from onnx_amp.graph.ops import LINEAR_OPS
from onnx_amp.graph.prepare import Prepared, collector_paused, fingerprint, first_fingerprint
from onnx_amp.graph.ranges import Ranges
from onnx_amp.graph.walk import name_of
from onnx_amp.options.choices import IO, Accumulate, Precision
from onnx_amp.options.declared import Policy
from onnx_amp.planning.hazards import stale_plan_warnings
from onnx_amp.planning.overrides import policies_of_graphs
from onnx_amp.planning.patterns.states import is_cache
from onnx_amp.planning.planner import Planner, may_sum_low
from onnx_amp.planning.replay import adopt
from onnx_amp.planning.spans import HEADROOM
from onnx_amp.rewrite.apply import apply_plan
from onnx_amp.rewrite.pack import Blocks, with_restored_weights
from onnx_amp.rewrite.weights import share_integer_constants
from onnx_amp.samples.sample import Samples
from onnx_amp.text import qualified
from onnx_amp.tuning.retarget import TrialFeeds, refuse_training_graph, retarget

T = TypeVar("T")
_SMALLEST_SHARED_WEIGHT = 64  # Weights with fewer elements are not taken to be shared.


@dataclass
class SourceGraph:
    """One graph of the model before it is converted, with what has been found out about it."""

    prepared: Prepared
    fingerprint: str
    flow: Dataflow
    mixed: Precision | None
    """The graph's own 16-bit type, if it is mixed already and the planner must lower only what the user names."""
    opset: int | None
    """The opset that the graph was moved to, if it was moved."""
    ranges: Ranges | None = None
    """The ranges on the samples, which `Conversion.decide` sets."""

    @cached_property
    def lean(self) -> ir.Model:
        """Returns a copy whose equal integer constants are shared. It has fewer nodes, and so is quicker to run."""
        model = self.prepared.model.clone()
        share_integer_constants(model)
        return model

    @cached_property
    def macs(self) -> dict[str, int]:
        return count_macs(self.prepared, self.ranges.shapes if self.ranges else None)


class Conversion:
    """Makes the plans for one model, and applies them to copies of its graphs.

    Nodes go by their qualified names. `decide` must be called before the other methods, and may be called again.
    """

    def __init__(
        self, driver: Driver, policy: Policy, replayed: Plan | None, input_range: list[str], samples: Samples | None
    ) -> None:
        self._driver, self._policy, self._replayed = driver, policy, replayed
        model = driver.model
        self.graphs: dict[str, SourceGraph] = {}
        has_samples, feeds = samples is not None, TrialFeeds(driver, samples)
        stores_scales = policy.scheme and not policy.scheme.is_for_weights
        self._weights = weights_fingerprint(each.model for each in model.prepared.values()) if stores_scales else None
        self.has_stale_scales = bool(replayed and replayed.weights not in (None, self._weights))
        """Whether a replayed plan's 8-bit scales were measured with other weights."""
        if self.has_stale_scales and not has_samples:
            raise InputError(
                f"The plan's 8-bit scales were measured with other weights than {model.label}'s, and would clip. "
                "Give --data, so that the same layers get new ones."
            )
        packings = (each.packing for each in replayed.nodes.values()) if replayed else ()
        self.lacks_blocks = any(each and each.granularity is Granularity.BLOCK for each in packings)
        """Whether a replayed plan has weights in blocks, which must be rounded again on samples."""
        if self.lacks_blocks and not has_samples:
            raise InputError(
                "The plan's 4-bit weights are rounded by what each layer reads, which a plan does not hold. "
                "Give --data. The samples that made the plan give the same model."
            )
        self.blocks: Blocks = {}
        """The weights that have been rounded in blocks, by their layer's name."""
        for name, prepared in model.prepared.items():
            refuse_training_graph(prepared.model, prepared.label)
            with collector_paused():
                structure = fingerprint(prepared.model)
            planned = replayed.part(name).graph if replayed else structure
            if planned != structure and planned != first_fingerprint(model.graphs[name]):
                raise InputError(
                    f"The plan was made for a different graph than {prepared.label}'s. Make a new one with --save-plan."
                )
            source = retarget(prepared, policy, partial(feeds.of, name), replayed)
            with collector_paused():
                flow = Dataflow(source.prepared.model, driver.links)
            self.graphs[name] = SourceGraph(source.prepared, structure, flow, source.mixed, source.opset)
        self._input_range = input_range
        self._may_narrow_cache = driver.owns_a_cache
        # This refuses a wrong name early.
        ranges_of_inputs([model.graph for model in self.models.values()], input_range)
        self._planners: dict[str, Planner] = {}
        self._adopted: dict[str, Plan] = {}
        self.provers: dict[str, Prover] = {}

    @property
    def models(self) -> dict[str, ir.Model]:
        return {name: graph.prepared.model for name, graph in self.graphs.items()}

    @property
    def macs(self) -> dict[str, int]:
        return {qualified(name, node): n for name, graph in self.graphs.items() for node, n in graph.macs.items()}

    @property
    def can_search(self) -> bool:
        """Returns whether the plan may be changed, which a replayed one may not."""
        return self._replayed is None

    def decide(self, ranges: Mapping[str, Ranges] | None) -> None:
        """Plans each graph, or checks the replayed plan against it.

        `ranges` are those measured on the samples, if any.
        """
        for name, graph in self.graphs.items():
            graph.ranges = ranges[name] if ranges else None
        with (
            progress.task("Checking the plan against the weights" if self._replayed else "Planning"),
            collector_paused(),
        ):
            io_names = set() if self._replayed else self._io_names()
            nodes = [graph.flow.nodes for graph in self.graphs.values()]
            policies = dict(zip(self.graphs, policies_of_graphs(self._policy, nodes), strict=True))
            warnings: dict[str, list[str]] = {}
            for name, given in self._until_bounds_hold(self.models):
                if self._replayed:
                    warnings[name] = self._adopt(name, self._replayed, given)
                else:
                    warnings[name] = self._plan(name, policies[name], io_names, given)
        for name, graph in self.graphs.items():
            graph.prepared.warnings += [each for each in warnings[name] if each not in graph.prepared.warnings]
        for twins in self._twins if self._planners else ():
            self._treat_alike(twins)

    @property
    def narrows_cache_by_default(self) -> bool:
        """Returns whether the plans make a generator's cache 16-bit, although no --io asks for that."""
        return "io" not in self._policy.given and bool(self._io_names())

    def keep_cache_in_fp32(self) -> None:
        """Plans the graphs again, on the same ranges, and leaves the cache as the source has it."""
        self._may_narrow_cache = False
        self.decide({name: graph.ranges for name, graph in self.graphs.items() if graph.ranges})

    def bound_packed_weights(self, plan: Plan) -> None:
        """Finds the bounds again, for the weights that the plan's packed layers really compute with."""
        if not any(each.packing for each in plan.nodes.values()):
            return
        with progress.task("Checking the rounded weights for overflow"), collector_paused():
            models = {
                n: with_restored_weights(m, plan.part(n), entries_of_graph(n, self.blocks))
                for n, m in self.models.items()
            }
            flows = {name: Dataflow(model, self._driver.links) for name, model in models.items()}
            for name, given in self._until_bounds_hold(models):
                self.provers[name] = Prover(flows[name], plan.part(name), given)

    def _until_bounds_hold(self, models: Mapping[str, ir.Model]) -> Iterator[tuple[str, InputAssumptions]]:
        """Yields each graph that needs a new prover, with the assumptions to give it.

        A graph comes again until the bounds of what the graphs pass to each other are within what they assume.
        """
        induction, stale = Induction(self._driver.links, self._policy.precision.floats), list(self.graphs)
        input_ranges = ranges_of_inputs([model.graph for model in models.values()], self._input_range)
        while stale:
            given = InputAssumptions(input_ranges, dict(induction.carried))
            yield from ((name, given) for name in stale)
            changed = induction.revise([prover.bounds for prover in self.provers.values()])
            stale = [name for name, model in models.items() if changed & {v.name for v in model.graph.inputs}]

    def is_outgrown_by(self, wider: Mapping[str, Ranges]) -> bool:
        """Returns whether some tensor is too large for 16 bits in `wider`, and larger than the plan allowed for."""
        largest = self._policy.precision.floats.largest / HEADROOM
        return any(
            found.peak > largest and not (graph.ranges and graph.ranges.tensors.get(tensor) == found)
            for name, graph in self.graphs.items()
            for tensor, found in wider[name].tensors.items()
        )

    def plan(self, keep: Collection[str] = (), accumulate: Collection[str] = ()) -> Plan:
        """Returns the plan, with the nodes in `keep` in FP32 and FP32 accumulators for those in `accumulate`."""
        parts = dict(self._adopted)
        for name, planner in self._planners.items():
            parts[name] = planner.plan(*(entries_of_graph(name, dict.fromkeys(each)) for each in (keep, accumulate)))
        for name, part in parts.items():
            part.opset = self.graphs[name].opset
            # With no samples, nothing shows that the scales of a plan that names no weights suit these.
            part.weights = self._weights if self.graphs[name].ranges else part.weights
        return Plan.joined(parts)

    def open_accumulators(self, plan: Plan) -> list[str]:
        """Returns the products whose accumulator is the search's to choose."""
        return [
            qualified(name, name_of(node))
            for name, graph in self.graphs.items()
            for node in graph.flow.nodes
            if self._policy.accumulate is Accumulate.AUTO
            and may_sum_low(node, plan.nodes[qualified(name, name_of(node))], plan)
        ]

    def render(self, plan: Plan) -> dict[str, Prepared]:
        """Returns converted copies of the graphs, to be judged."""
        copies = {name: graph.lean.clone() for name, graph in self.graphs.items()}
        for name, copy in copies.items():
            apply_plan(copy, plan.part(name), entries_of_graph(name, self.blocks))
        label = "the converted model"
        return {n: replace(g.prepared, model=copies[n], label=qualified(n, label)) for n, g in self.graphs.items()}

    @cached_property
    def _twins(self) -> list[list[tuple[str, ir.Node]]]:
        """Returns the groups of products that hold the same weights, as a folder's decoders do.

        Each product comes with the name of its graph.
        """
        by_weights = defaultdict(list)
        for name, graph in self.graphs.items() if LONE not in self.graphs else ():
            for node in graph.flow.of_type(LINEAR_OPS):
                extent = graph.flow.constants.get(node.inputs[1]) if node.inputs[1:] and node.inputs[1] else None
                if extent and extent.size >= _SMALLEST_SHARED_WEIGHT:
                    by_weights[extent.size, extent.low, extent.high].append((name, node))
        return [twins for twins in by_weights.values() if twins[1:]]

    @cached_property
    def first_twins(self) -> dict[ir.Node, ir.Node]:
        """Maps each product that has twins to the first product of its group."""
        return {node: twins[0][1] for twins in self._twins for _, node in twins}

    def _plan(self, name: str, policy: Policy, io_names: set[str], given: InputAssumptions) -> list[str]:
        """Makes the planner and the prover of one graph, and returns the planner's warnings."""
        graph = self.graphs[name]
        planner = self._planners[name] = Planner(
            graph.flow,
            policy,
            graph.fingerprint,
            macs=lambda: graph.macs,
            given=given,
            io_names=io_names,
            ranges=graph.ranges,
            mixed=graph.mixed,
        )
        self.provers[name] = planner.prover
        return planner.warnings

    def _adopt(self, name: str, replayed: Plan, given: InputAssumptions) -> list[str]:
        """Takes one graph's part of a replayed plan, makes its prover, and returns the warnings about it."""
        graph = self.graphs[name]
        plan, warnings = adopt(replayed.part(name), graph.flow)
        self._adopted[name], self.provers[name] = plan, Prover(graph.flow, plan, given)
        if self._weights and not (plan.weights or graph.ranges):
            warnings.append(
                "The plan does not say which weights its 8-bit scales were measured with, and after retraining they "
                "clip. Replay it once with --data and --save-plan, so that it does."
            )
        return warnings + stale_plan_warnings(plan, graph.flow, self.provers[name], graph.ranges)

    def _treat_alike(self, twins: list[tuple[str, ir.Node]]) -> None:
        """Gives twins the same stored weights.

        If one of them is FP32, all are. Otherwise their weights all get the largest shift that any needs.
        """
        decisions = [self._planners[name].decision(node) for name, node in twins]
        shift = max((each.shifts or (0, 0))[1] for each in decisions)
        is_kept = any(each.precision is Precision.FP32 for each in decisions)
        for (name, node), own in zip(twins, decisions, strict=True):
            first, second = own.shifts or (0, 0)
            if own.is_low and is_kept:
                reason = "its weights are FP32 in another graph"
                self._planners[name].overrule(node, Decision(own.op, Precision.FP32, Rule.RANGE, reason))
            elif own.is_low and 0 <= second < shift:
                reason = "rescaled: so are its weights in another graph"
                self._planners[name].overrule(node, replace(own, rule=Rule.RANGE, reason=reason, shifts=(first, shift)))

    def _io_names(self) -> set[str]:
        """Returns the inputs and outputs that take the low precision.

        They are those that --io names, with the ones that are linked to them. By default they are a driver's own cache.
        """
        io, links = self._policy.io, self._driver.links
        if not isinstance(io, IO):
            specs = [spec for model in self.models.values() for spec in (*input_specs(model), *output_specs(model))]
            return links.with_partners(named_ends(io, specs))
        is_mixed = any(graph.mixed for graph in self.graphs.values())
        is_settled = "io" in self._policy.given or self._policy.computes_in_fp32 or is_mixed
        if is_settled or not self._may_narrow_cache or self._policy.precision.floats is Precision.FP32:
            return set()
        cache = {name for pair in links.pairs if not pair[1].startswith("encoder") for name in pair}
        return set() if any(self._unfit_for_a_cache(cache)) else cache

    def _unfit_for_a_cache(self, names: set[str]) -> Iterator[ir.Value]:
        """Yields each state that is updated by arithmetic, or that the samples show to be too large."""
        for graph in self.graphs.values():
            yield from (state for state in graph.flow.fed_back if not is_cache(graph.flow, state))
            for value in graph.flow.model.graph.outputs:
                found = graph.ranges.tensors.get(name_of(value)) if graph.ranges and value.name in names else None
                if found and HEADROOM * found.peak > self._policy.precision.floats.largest:
                    yield value


def entries_of_graph(graph: str, nodes: Mapping[str, T]) -> dict[str, T]:
    """Returns the entries of those nodes that lie in one graph, under their own names."""
    prefix = qualified(graph, "")
    return {node.removeprefix(prefix): each for node, each in nodes.items() if node.startswith(prefix)}
