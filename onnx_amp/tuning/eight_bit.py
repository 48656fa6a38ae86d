"""The lowest step: from an FP16 plan that is within budget, as many multiply-accumulates in 8 bits as it allows."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

from onnx_amp import progress
from onnx_amp.formats.plan import Plan
from onnx_amp.formats.scheme import Granularity, Scheme
from onnx_amp.metrics import Validation
from onnx_amp.planning.eight_bit import Quantiser
from onnx_amp.planning.scales import Quantisers, Technique
from onnx_amp.tuning.choice import Nodes, by_leader
from onnx_amp.tuning.conversion import Conversion, within
from onnx_amp.tuning.findings import Quantising
from onnx_amp.tuning.layers import Layers
from onnx_amp.tuning.predictor import Predictor
from onnx_amp.tuning.scorers import Errors, Quantised, Scorer
from onnx_amp.tuning.search import OutOfTimeError, Search
from onnx_amp.tuning.sensitivity import USUAL_WORK
from onnx_amp.tuning.trials import MOST_SEARCHED, SearchSettings, TimeLimit, Trials
from onnx_amp.validation.judge import Judge
from onnx_amp.validation.stress import LargestInput, failed_stress, only_stress_fails

_FIXED, _BY_TOKEN = range(2)  # These are the places of the two scorers.
_WORK_PREDICTED = 3 * USUAL_WORK  # In 8 bits, one input differs from the next far more than in 16.
_MOST_ROUNDS = 3  # Each ends with the whole verdict.
_TOWARDS_STRESS = 1 / 3, 2 / 3, 1
_CLEAR_GAIN = 0.97  # A technique must leave at most this share of the drift, since a smaller gain may be chance.
_NEAR_MISS = 1.25  # Up to this excess, a plan failed by chance, and not for a wrong scale.
_FOR_FIXED_SCALES = 0.1  # All the fixed scales that could be token scales may add this share to the squared drift.


class EightBitSearch:
    """Half of the samples calibrate. The rest choose the techniques, and have the last word."""

    def __init__(self, conversion: Conversion, judge: Judge, fp16: Plan, scheme: Scheme, limit: TimeLimit) -> None:
        self._judge, self._scheme, self._limit = judge, scheme, limit
        self._trials = Trials(conversion, judge, limit, is_quantised=True)
        self._predictor = Predictor(conversion, judge.reference, self._scorers, _WORK_PREDICTED)
        self._layers = Layers(conversion, judge.reference, fp16, scheme)
        self._glanced = self._trials.affordable(self._layers.held_out)
        """These samples choose the techniques. Only such others show which scales clip, so they are predicted too."""
        self._techniques: list[Technique] = []
        self._options = self._layers.quantisers(self._techniques)
        self._by_token: Collection[str] = ()
        """These layers have a scale for each token, if they can."""

    def run(self, floor: float) -> tuple[Plan, Validation, Quantising]:
        """`floor` is the drift of the FP16 plan."""
        layers, reference = self._layers, self._judge.reference
        hard = [each.name for each in reference.stress if isinstance(each, LargestInput)]
        searched = layers.seen[:MOST_SEARCHED] if reference.has_separate_samples else layers.seen
        settings, kept, result = SearchSettings(searched, layers.held_out, hard), Nodes(), self._choose_techniques()

        def explain(kept: Nodes, failed: Validation) -> Iterator[Errors]:
            self._predict_on(failed, settings)
            yield {(): floor**2} | by_leader(self._errors(), layers.leaders)

        is_blind = partial(layers.is_blind, self._predictor.blind)
        unit = self._unit(result)
        search = Search(layers.costs, unit, explain, is_blind, self._trials.effort, layers.borders)
        if self._by_token:
            self._choose_token_scales(result, settings)
        # On so few samples, the worst part is far out by chance.
        if 1 < result.drift / unit < result.excess < math.inf:
            result.excess = math.sqrt(result.excess * result.drift / unit)
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            found = self._trials.search("layers to keep in 16 bits", search, self._plan, settings, {kept: result})
            kept = found.kept if found.is_met else Nodes(layers.costs)
            plan, result = self._trials.validate_quantised(self._plan(kept), settings)
            if result.passed or not (rounds_left and found.is_met):
                break
            hard += [each.name for each in failed_stress(result)]
            if not only_stress_fails(result):  # The held-out samples now steer too, though they still set no scale.
                everything = SearchSettings(range(len(reference.samples)), [], hard, layers.held_out)
                settings = everything if settings.apart else everything._replace(samples=layers.held_out)
            result = self._with_better_scales(result, kept, settings)
        if not result.passed and kept != Nodes(layers.costs):
            plan, result = self._trials.validate_quantised(self._plan(layers.costs), settings)
        left = [name for name in layers.leaders if not plan.nodes[name].quantisation]
        summary = self._trials.summary(left, settings.for_the_verdict_on(plan))
        used = [each for each in self._techniques if each is not Technique.TOKEN_SCALES or _with_token_scales(plan)]
        return plan, result, Quantising(techniques=list(used), search=summary)

    def replayed(self, replayed: Plan) -> tuple[Plan, Validation]:
        """Gives the layers that a replayed plan has in 8 bits new scales, for the weights that it now meets."""
        self._choose_techniques(_with_token_scales(replayed))
        plan = self._plan()
        return plan, self._trials.validate(plan, SearchSettings(self._layers.seen, self._layers.held_out, []))

    def _plan(self, kept: Collection[str] = ()) -> Plan:
        return self._layers.plan(_picked(self._options, self._by_token), kept)

    def _choose_techniques(self, by_token: Collection[str] | None = None) -> Validation:
        """Keeps each that lessens the drift with every layer quantised, and returns the best run's result.

        Unless `by_token` names them, all layers have a scale for each token that can, if fixed scales drift too far.
        """
        layers, samples = self._layers, self._glanced
        if by_token or (by_token is None and layers.have_outliers):
            self._allow_token_scales(by_token)
        least = self._trials.briefly(self._plan(), samples)
        is_enough = least.passed and least.steady_drift <= self._scheme.default_drift
        if by_token is None and not is_enough and self._allow_token_scales() and layers.matter(self._by_token):
            least = self._trials.briefly(self._plan(), samples)
        is_quick = self._trials.effort.releases > 0
        for technique in progress.track(list(Technique)[1:], "Choosing how to quantise"):
            if technique is Technique.RAISING_FAINT_CHANNELS and not (is_quick or layers.have_faint_channels):
                continue
            options = layers.quantisers([*self._techniques, technique])
            before, tried = _picked(self._options, self._by_token), _picked(options, self._by_token)
            if layers.matter([name for name in tried if tried[name] != before[name]]):
                result = self._trials.briefly(layers.plan(tried, ()), samples)
                if result.steady_drift < _CLEAR_GAIN * least.steady_drift:
                    self._techniques, self._options, least = [*self._techniques, technique], options, result
        return least

    def _allow_token_scales(self, layers: Collection[str] | None = None) -> bool:
        """Gives them to these layers, or to all that can have them. Returns whether that is news to any."""
        if Technique.TOKEN_SCALES in self._techniques:
            return False
        self._techniques.insert(0, Technique.TOKEN_SCALES)
        self._options = self._layers.quantisers(self._techniques)
        self._by_token = layers or _may_have_token_scales(self._options)
        return bool(self._by_token)

    def _choose_token_scales(self, last: Validation, settings: SearchSettings) -> None:
        """Leaves a fixed scale only where that is predicted to add next to nothing.

        A token scale costs one more kernel at most, and so far less than a layer in 16 bits does.
        """
        if not (groups := self._layers.reading_alike(_may_have_token_scales(self._options))):
            return
        with suppress(OutOfTimeError):
            self._predict_on(last, settings)
            fixed, by_token = (self._predictor.errors(scorer) for scorer in (_FIXED, _BY_TOKEN))

            def added_by(group: Sequence[str]) -> float:
                extra = math.fsum(fixed.get((name,), 0.0) - by_token.get((name,), 0.0) for name in group)
                return max(extra, 0.0) if self._predictor.blind.isdisjoint(group) else math.inf

            groups.sort(key=added_by)
            room = _FOR_FIXED_SCALES * min(math.fsum(by_token.values()), self._unit(last) ** 2)
            totals = accumulate(map(added_by, groups))
            self._by_token = {
                name for group, total in zip(groups, totals, strict=True) if total > room for name in group
            }

    def _with_better_scales(self, failed: Validation, kept: Nodes, settings: SearchSettings) -> Validation:
        """Tries the cures that keep every layer in 8 bits: more token scales, and room for the stress inputs' peaks."""
        before = self._plan(kept)
        if self._allow_token_scales() or failed.excess > _NEAR_MISS:
            self._choose_token_scales(failed, settings)
        if (plan := self._plan(kept)) != before:
            failed = self._trials.trial(plan, settings)
        for share in _TOWARDS_STRESS if only_stress_fails(failed) and not self._limit.is_reached else ():
            options = self._layers.quantisers(self._techniques, share)
            roomier = self._layers.plan(_picked(options, self._by_token), kept)
            if roomier == plan or (result := self._trials.trial(roomier, settings)).excess >= failed.excess:
                break
            self._options, plan, failed = options, roomier, result
            if result.passed:
                break
        return failed

    def _unit(self, result: Validation) -> float:
        """Returns the drift that the limits go with."""
        return self._judge.budget.drift_for(has_a_task=result.is_judged_by_task)

    def _predict_on(self, result: Validation, settings: SearchSettings) -> None:
        self._limit.require_time()
        self._predictor.predict_on(self._predictor.telling_input(result, [*self._glanced, *settings.samples]))

    def _errors(self) -> Errors:
        by_token = self._predictor.errors(_BY_TOKEN)
        return self._predictor.errors(_FIXED) | {(name,): by_token.get((name,), 0.0) for name in sorted(self._by_token)}

    def _scorers(self, graph: str) -> list[Scorer]:
        fixed = self._layers.plan(_picked(self._options, ()), ()).nodes
        with_adds = {
            name: Quantiser(each.quantisation, each.equalising) for name, each in fixed.items() if each.quantisation
        }
        by_token = {name: self._options[name].by_token for name in _may_have_token_scales(self._options)}
        return [Quantised(within(graph, with_adds)), Quantised(within(graph, by_token))]


def _picked(options: Mapping[str, Quantisers], by_token: Collection[str]) -> dict[str, Quantiser]:
    return {name: each.by_token if name in by_token else each.fixed for name, each in options.items()}


def _may_have_token_scales(options: Mapping[str, Quantisers]) -> set[str]:
    return {name for name, each in options.items() if each.by_token != each.fixed}


def _with_token_scales(plan: Plan) -> Sequence[str]:
    schemes = {name: each.quantisation.activation for name, each in plan.nodes.items() if each.quantisation}
    return [name for name, scheme in schemes.items() if scheme and scheme.granularity is Granularity.TOKEN]
