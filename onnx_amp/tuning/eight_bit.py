"""Takes an FP16 plan that is within budget, and puts as many multiply-accumulates in 8 bits as the budget allows."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate

from onnx_amp import progress
from onnx_amp.formats.plan import Plan
from onnx_amp.formats.scheme import Granularity, Scheme
from onnx_amp.metrics.result import Validation
from onnx_amp.planning.eight_bit import Quantiser
from onnx_amp.planning.scales import Quantisers, Technique
from onnx_amp.tuning.choice import Nodes
from onnx_amp.tuning.conversion import Conversion, entries_of_graph
from onnx_amp.tuning.findings import Quantising
from onnx_amp.tuning.layers import EightBitLayers, quantisers_in
from onnx_amp.tuning.scorers import Errors, QuantisedLayers, Scorer
from onnx_amp.tuning.search import OutOfTimeError
from onnx_amp.tuning.sensitivity import USUAL_WORK
from onnx_amp.tuning.step_down import StepDown
from onnx_amp.tuning.trials import MOST_SEARCHED, SearchSettings, TimeLimit, largest_inputs
from onnx_amp.validation.judge import Judge
from onnx_amp.validation.stress import failed_stress, only_stress_fails

_FIXED, _BY_TOKEN = range(2)  # These are the indices of the two scorers.
_WORK_PREDICTED = 3 * USUAL_WORK  # In 8 bits, one input differs from the next far more than in 16.
_MOST_ROUNDS = 3  # Each round ends with the whole verdict.
_TOWARDS_STRESS = 1 / 3, 2 / 3, 1  # The scales go these shares of the way to the stress inputs' peaks, in turn.
_CLEAR_GAIN = 0.97  # A technique must leave at most this share of the drift, since a smaller gain may be chance.
_NEAR_MISS = 1.25  # Up to this excess, a plan failed by chance, and not for a wrong scale.
_FOR_FIXED_SCALES = 0.1  # All the fixed scales that could be token scales may add this share to the squared drift.


class EightBitSearch(StepDown):
    """Chooses how to quantise the layers, and which of them stay in 16 bits.

    Half of the samples set the scales. The other half choose the techniques, and give the final figures.
    """

    def __init__(self, conversion: Conversion, judge: Judge, fp16: Plan, scheme: Scheme, limit: TimeLimit) -> None:
        super().__init__(conversion, judge, limit, _WORK_PREDICTED)
        self._scheme = scheme
        self._layers = EightBitLayers(conversion, judge.reference, fp16, scheme)
        self._glanced = self._also_predicted = self._trials.samples_for_a_glance(self._layers.held_out)
        """The held-out samples that choose the techniques.

        Only those show which scales clip, so they are predicted on too.
        """
        self._techniques: list[Technique] = []
        self._options = self._layers.quantisers(self._techniques)
        self._by_token: Collection[str] = ()
        """The layers that have a scale for each token, if they can."""

    def run(self, floor: float) -> tuple[Plan, Validation, Quantising]:
        """Returns the best plan, its validation and a summary of the search. `floor` is the drift of the FP16 plan."""
        layers, stress = self._layers, largest_inputs(self._judge)
        searched = layers.seen[:MOST_SEARCHED] if self._reference.has_separate_samples else layers.seen
        self._settings = SearchSettings(searched, layers.held_out, stress)
        kept, result = Nodes(), self._choose_techniques()
        search = self._new_search(layers.costs, result, floor, self._trials.effort, layers.borders)
        if self._by_token:
            self._choose_token_scales(result)
        # On so few samples, the worst part is far out by chance.
        if 1 < result.drift / search.max_drift < result.excess < math.inf:
            result.excess = math.sqrt(result.excess * result.drift / search.max_drift)
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            kept, is_met = self._run_search(search, {kept: result})
            plan, result = self._trials.validate_quantised(self._plan(kept), self._settings)
            if result.passed or not (rounds_left and is_met):
                break
            stress += [each.name for each in failed_stress(result)]
            if not only_stress_fails(result):  # The held-out samples now steer too, though they still set no scale.
                everything = SearchSettings(range(len(self._reference.samples)), [], stress, layers.held_out)
                self._settings = everything if self._settings.apart else everything._replace(samples=layers.held_out)
            result = self._with_better_scales(result, kept)
        if not result.passed and kept != Nodes(layers.costs):
            plan, result = self._trials.validate_quantised(self._plan(layers.costs), self._settings)
        left = [name for name in layers.groups.leaders if not plan.nodes[name].quantisation]
        summary = self._trials.summary(left, self._settings.for_the_verdict_on(plan))
        used = [each for each in self._techniques if each is not Technique.TOKEN_SCALES or _with_token_scales(plan)]
        return plan, result, Quantising(techniques=list(used), search=summary)

    def replayed(self, replayed: Plan) -> tuple[Plan, Validation]:
        """Gives the layers that a replayed plan has in 8 bits new scales, for the weights that it now meets."""
        self._choose_techniques(_with_token_scales(replayed))
        plan = self._plan()
        return plan, self._trials.validate(plan, SearchSettings(self._layers.seen, self._layers.held_out, []))

    def _plan(self, kept: Collection[str] = ()) -> Plan:
        return self._layers.plan(_chosen_quantisers(self._options, self._by_token), kept)

    def _choose_techniques(self, by_token: Collection[str] | None = None) -> Validation:
        """Adopts each technique that lessens the drift with every layer quantised, and returns the best trial's result.

        `by_token` names the layers that get a scale for each token. Without it, all that can have one get one, if fixed
        scales drift too far.
        """
        layers, samples = self._layers, self._glanced
        if by_token or (by_token is None and layers.have_outliers):
            self._allow_token_scales(by_token)
        least = self._trials.quick_trial(self._plan(), samples)
        is_enough = least.passed and least.steady_drift <= self._scheme.default_drift
        if (
            by_token is None
            and not is_enough
            and self._allow_token_scales()
            and layers.are_worth_a_trial(self._by_token)
        ):
            least = self._trials.quick_trial(self._plan(), samples)
        is_quick = self._trials.effort.releases > 0
        for technique in progress.track(list(Technique)[1:], "Choosing how to quantise"):
            if technique is Technique.RAISING_FAINT_CHANNELS and not (is_quick or layers.have_faint_channels):
                continue
            options = layers.quantisers([*self._techniques, technique])
            before, tried = (
                _chosen_quantisers(self._options, self._by_token),
                _chosen_quantisers(options, self._by_token),
            )
            if layers.are_worth_a_trial([name for name in tried if tried[name] != before[name]]):
                result = self._trials.quick_trial(layers.plan(tried, ()), samples)
                if result.steady_drift < _CLEAR_GAIN * least.steady_drift:
                    self._techniques, self._options, least = [*self._techniques, technique], options, result
        return least

    def _allow_token_scales(self, layers: Collection[str] | None = None) -> bool:
        """Gives token scales to these layers, or by default to all that can have them.

        Returns whether any layer gained one. A second call does nothing.
        """
        if Technique.TOKEN_SCALES in self._techniques:
            return False
        self._techniques.insert(0, Technique.TOKEN_SCALES)
        self._options = self._layers.quantisers(self._techniques)
        self._by_token = layers or _may_have_token_scales(self._options)
        return bool(self._by_token)

    def _choose_token_scales(self, last: Validation) -> None:
        """Leaves a fixed scale only where that is predicted to add next to nothing.

        A token scale costs one more kernel at most, and so far less than a layer in 16 bits does.
        """
        if not (groups := self._layers.grouped_by_activation(_may_have_token_scales(self._options))):
            return
        with suppress(OutOfTimeError):
            self._predict_on(last)
            fixed, by_token = (self._predictor.errors(scorer) for scorer in (_FIXED, _BY_TOKEN))

            def added_by(group: Sequence[str]) -> float:
                extra = math.fsum(fixed.get((name,), 0.0) - by_token.get((name,), 0.0) for name in group)
                return max(extra, 0.0) if self._predictor.blind.isdisjoint(group) else math.inf

            groups.sort(key=added_by)
            room = _FOR_FIXED_SCALES * min(math.fsum(by_token.values()), self._max_drift(last) ** 2)
            totals = accumulate(map(added_by, groups))
            self._by_token = {
                name for group, total in zip(groups, totals, strict=True) if total > room for name in group
            }

    def _with_better_scales(self, failed: Validation, kept: Nodes) -> Validation:
        """Tries the cures that keep every layer in 8 bits, and returns the result with the scales that it settled on.

        The cures are more token scales, and room in the fixed scales for the stress inputs' peaks.
        """
        before = self._plan(kept)
        if self._allow_token_scales() or failed.excess > _NEAR_MISS:
            self._choose_token_scales(failed)
        if (plan := self._plan(kept)) != before:
            failed = self._trials.trial(plan, self._settings)
        for share in _TOWARDS_STRESS if only_stress_fails(failed) and not self._limit.is_reached else ():
            options = self._layers.quantisers(self._techniques, share)
            roomier = self._layers.plan(_chosen_quantisers(options, self._by_token), kept)
            if roomier == plan or (result := self._trials.trial(roomier, self._settings)).excess >= failed.excess:
                break
            self._options, plan, failed = options, roomier, result
            if result.passed:
                break
        return failed

    def _errors(self) -> Errors:
        fixed, by_token = self._predictor.errors(_FIXED), self._predictor.errors(_BY_TOKEN)
        errors = fixed | {(name,): by_token.get((name,), 0.0) for name in sorted(self._by_token)}
        return self._layers.groups.summed_errors(errors)

    def _is_blind(self, choice: str) -> bool:
        return self._layers.is_blind(self._predictor.blind, choice)

    def _scorers(self, graph: str) -> list[Scorer]:
        """Returns one scorer for fixed scales, which also covers the quantised Adds, and one for token scales."""
        with_adds = quantisers_in(self._layers.plan(_chosen_quantisers(self._options, ()), ()))
        by_token = {name: self._options[name].by_token for name in _may_have_token_scales(self._options)}
        return [QuantisedLayers(entries_of_graph(graph, with_adds)), QuantisedLayers(entries_of_graph(graph, by_token))]


def _chosen_quantisers(options: Mapping[str, Quantisers], by_token: Collection[str]) -> dict[str, Quantiser]:
    return {name: each.by_token if name in by_token else each.fixed for name, each in options.items()}


def _may_have_token_scales(options: Mapping[str, Quantisers]) -> set[str]:
    return {name for name, each in options.items() if each.by_token != each.fixed}


def _with_token_scales(plan: Plan) -> Sequence[str]:
    schemes = {name: each.quantisation.activation for name, each in plan.nodes.items() if each.quantisation}
    return [name for name, scheme in schemes.items() if scheme and scheme.granularity is Granularity.TOKEN]
