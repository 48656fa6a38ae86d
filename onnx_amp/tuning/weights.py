"""Takes an FP16 plan that is within budget, and stores the weights in as few bytes as it allows.

Activations stay FP16.
"""

import hashlib
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from onnx_amp.formats.plan import Plan, Quantisation, Rule
from onnx_amp.formats.scheme import Granularity, Scheme
from onnx_amp.graph.eight_bit import Layer
from onnx_amp.graph.walk import name_of
from onnx_amp.metrics.result import Validation
from onnx_amp.planning.eight_bit import widths_of
from onnx_amp.rewrite.pack import codes_for, restored
from onnx_amp.text import qualified
from onnx_amp.tuning.blocks import round_in_blocks
from onnx_amp.tuning.choice import Nodes
from onnx_amp.tuning.conversion import Conversion, entries_of_graph
from onnx_amp.tuning.findings import Quantising
from onnx_amp.tuning.groups import WeightGroups
from onnx_amp.tuning.held_out import split_for_scales
from onnx_amp.tuning.layers import layers_that_ran
from onnx_amp.tuning.scorers import Errors, OtherWeights, Scorer
from onnx_amp.tuning.search import Effort
from onnx_amp.tuning.step_down import StepDown
from onnx_amp.tuning.trials import MOST_SEARCHED, SearchSettings, TimeLimit, largest_inputs
from onnx_amp.validation.judge import Judge
from onnx_amp.validation.stress import failed_stress, only_stress_fails

_MOST_ROUNDS = 3  # Each round ends with the whole verdict.


class WeightSearch(StepDown):
    """Chooses the width, or number of bits, of each layer's weights.

    Each width of a tensor of weights is one choice, and keeping that choice denies the tensor that width. Half of the
    samples guide the rounding in blocks. Only the others show its true error, so the search runs on those.
    """

    _sought = "weights that need more bits"

    def __init__(self, conversion: Conversion, judge: Judge, plan: Plan, scheme: Scheme, limit: TimeLimit) -> None:
        """Rounds the weights. If the `plan` is a replayed one, only the layers that it has quantised are taken."""
        super().__init__(conversion, judge, limit, by_tokens=True)
        self._scheme = scheme
        found, self._fp16 = layers_that_ran(conversion, self._reference, plan, scheme)
        self._layers = {qualified(graph, name_of(each.node)): each for graph, own in found.items() for each in own}
        self._groups = WeightGroups({name: _weights_digest(layer) for name, layer in self._layers.items()})
        self._leaders = self._groups.leaders
        self._fixed = {leader for name, leader in self._leaders.items() if plan.nodes[name].rule is Rule.OVERRIDE}
        """The leaders of the groups that an override holds, and that the search may not widen."""
        self._verdict_settings = SearchSettings(range(len(self._reference.samples)), [], [])
        self._widths = {name: widths_of(layer, scheme) for name, layer in self._layers.items()}
        # A layer that holds a copy of a table has only the table's widths, so that the two are stored once.
        tables = {self._leaders[name]: self._widths[name] for name, layer in self._layers.items() if layer.is_table}
        self._widths |= {name: tables[leader] for name, leader in self._leaders.items() if leader in tables}
        packings = {
            name: self._widths[name][0] if conversion.can_search else plan.nodes[name].packing for name in self._layers
        }
        blocked = {
            name: self._layers[name]
            for name, each in packings.items()
            if each and each.granularity is Granularity.BLOCK
        }
        in_blocks = {graph: list(entries_of_graph(graph, blocked).values()) for graph in found}
        if nodes := {each.node for own in in_blocks.values() for each in own}:
            self._verdict_settings = SearchSettings(*split_for_scales(self._reference, nodes, scheme.bits), [])
            conversion.blocks = round_in_blocks(
                self._reference, in_blocks, self._leaders, self._verdict_settings.samples, plan
            )

    def run(self, floor: float, effort: Effort | None = None) -> tuple[Plan, Validation, Quantising]:
        """Returns the best plan, its validation and a summary of the search. `floor` is the drift of the FP16 plan."""
        stress, costs = largest_inputs(self._judge), self._costs()
        unseen = self._verdict_settings.held_out or self._verdict_settings.samples
        self._settings = SearchSettings(unseen[:MOST_SEARCHED], [], stress)
        kept, result = Nodes(), self._trials.trial(self._plan(Nodes()), self._settings)
        search = self._new_search(costs, result, floor, effort or self._trials.effort)
        # The next width usually passes. With a run on either side of the budget, the search aims between them.
        wider = Nodes(costs).intersection(_choice(leader, self._scheme) for leader in self._leaders.values())
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            known = {kept: result}
            if not result.passed and wider not in (kept, Nodes(costs)):
                known = {wider: self._trials.trial(self._plan(wider), self._settings)} | known
            kept, is_met = self._run_search(search, known)
            plan, result = self._trials.validate_quantised(self._plan(kept), self._verdict_settings)
            if result.passed or not (rounds_left and is_met):
                break
            stress += [each.name for each in failed_stress(result)]
            if not only_stress_fails(result):
                everything = range(len(self._reference.samples))
                self._settings = SearchSettings(everything, [], stress, self._verdict_settings.held_out)
        for safer in kept | wider, Nodes(costs):
            if not result.passed and kept != safer:
                kept = safer
                plan, result = self._trials.validate_quantised(self._plan(kept), self._verdict_settings)
        left = [name for name in self._layers if not plan.nodes[name].quantisation]
        return plan, result, Quantising(techniques=[], search=self._trials.summary(left, self._verdict_settings))

    def replayed(self, plan: Plan) -> tuple[Plan, Validation]:
        """Returns a replayed plan as it is, with the verdict on its newly rounded weights."""
        return plan, self._trials.validate(plan, self._verdict_settings)

    def _plan(self, kept: Nodes) -> Plan:
        nodes = dict(self._fp16.nodes)
        for name, widths in self._widths.items():
            denied = [each for each in widths if _choice(self._leaders[name], each) in kept]
            scheme = next((each for each in widths if each not in denied), None)
            nodes[name] = replace(nodes[name], quantisation=Quantisation(weights=scheme) if scheme else None)
            if scheme != widths[0]:
                reason = f"the budget is missed with its weights in {denied[-1].bits} bits"
                nodes[name] = replace(nodes[name], rule=Rule.SEARCH, reason=reason)
            elif scheme != self._scheme:
                reason = f"not in {self._scheme.bits} bits: its weights are a table, or its inputs fill no blocks"
                nodes[name] = replace(nodes[name], reason=reason)
        return self._fp16.with_decisions(nodes)

    def _costs(self) -> dict[str, float]:
        """Returns the share of the layers' FP16 bytes that each choice saves over the next wider one."""
        sizes: Counter[str] = Counter()
        for name, layer in self._layers.items():
            for each in self._widths[name][::-1] if self._leaders[name] not in self._fixed else ():
                # The next width has twice as many bits.
                sizes[_choice(self._leaders[name], each)] += layer.weights.size * each.bits
        total = 16 * sum(layer.weights.size for layer in self._layers.values())
        return {choice: size / total for choice, size in sizes.items()}

    def _errors(self) -> Errors:
        """Returns what each width adds to the error of the next wider one.

        That part is there until the width and all narrower ones are denied.
        """
        found: Errors = defaultdict(float)
        by_width = {each: self._predictor.errors(place) for place, each in enumerate(self._scheme.widths)}
        for name, widths in self._widths.items():
            errors = [*(by_width[each].get((name,), 0.0) for each in widths), 0.0]
            for place in range(len(widths)):
                choices = tuple(_choice(self._leaders[name], each) for each in widths[: place + 1])
                found[choices] += max(errors[place] - errors[place + 1], 0.0)
        return dict(found)

    def _is_blind(self, choice: str) -> bool:
        return self._groups.has_any(choice.rpartition(" in ")[0], self._predictor.blind)

    def _scorers(self, graph: str) -> list[Scorer]:
        layers, decisions = entries_of_graph(graph, self._layers), self._fp16.part(graph).nodes
        blocks = entries_of_graph(graph, self._conversion.blocks)

        def weights_of(name: str, scheme: Scheme) -> dict[int, object]:
            layer, decision = layers[name], decisions[name]
            return {layer.place: restored(layer, codes_for(layer, scheme, decision, blocks), decision)}

        return [
            OtherWeights(
                {
                    name: partial(weights_of, name, each)
                    for name in layers
                    if each in self._widths[qualified(graph, name)]
                }
            )
            for each in self._scheme.widths
        ]


def _weights_digest(layer: Layer) -> object:
    """Returns a key that two layers share only if their weights are the same in every byte, in whatever layout."""
    return layer.inputs, hashlib.sha256(np.ascontiguousarray(layer.equalised()).data).digest()


def _choice(leader: str, scheme: Scheme) -> str:
    """Returns the search's name for one width of one group's weights."""
    return f"{leader} in {scheme.name}"
