"""The set-up that is shared by every search for a plan in fewer than 16 bits."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from onnx_amp.formats.plan import Plan
from onnx_amp.metrics.result import Validation
from onnx_amp.tuning.choice import NO_BORDERS, Borders, Nodes
from onnx_amp.tuning.conversion import Conversion
from onnx_amp.tuning.predictor import Predictor
from onnx_amp.tuning.scorers import Errors, Scorer
from onnx_amp.tuning.search import Effort, Search
from onnx_amp.tuning.sensitivity import USUAL_WORK
from onnx_amp.tuning.trials import SearchSettings, TimeLimit, Trials
from onnx_amp.validation.judge import Judge


class StepDown(ABC):
    """A search that starts from an FP16 plan within budget, and finds the choices that cannot take fewer bits.

    A subclass says what its choices are: how they are scored, and what plan a set of them gives.
    """

    _sought = "layers to keep in 16 bits"
    _settings: SearchSettings
    """The inputs of the next trials. A subclass sets them, and may widen them after a failed verdict."""
    _also_predicted: Sequence[int] = ()
    """Samples that a prediction may use although the trials do not run them."""

    def __init__(
        self,
        conversion: Conversion,
        judge: Judge,
        limit: TimeLimit,
        most_work: float = USUAL_WORK,
        *,
        by_tokens: bool = False,
    ) -> None:
        """`most_work` and `by_tokens` are passed to the `Predictor`."""
        self._conversion, self._judge, self._reference, self._limit = conversion, judge, judge.reference, limit
        self._trials = Trials(conversion, judge, limit, is_quantised=True)
        self._predictor = Predictor(conversion, judge.reference, self._scorers, most_work, by_tokens=by_tokens)

    @abstractmethod
    def _plan(self, kept: Nodes) -> Plan:
        """Returns the plan in which only the `kept` choices do not step down."""

    @abstractmethod
    def _scorers(self, graph: str) -> list[Scorer]:
        """Returns new scorers for one backward pass over the graph of this name."""

    @abstractmethod
    def _errors(self) -> Errors:
        """Returns what each choice adds to the squared drift, by the predictions so far."""

    @abstractmethod
    def _is_blind(self, choice: str) -> bool:
        """Returns whether the prediction cannot score the choice, which must then be measured by trials."""

    def _new_search(
        self, costs: Mapping[str, float], first: Validation, floor: float, effort: Effort, borders: Borders = NO_BORDERS
    ) -> Search:
        """Sets up a search. `first` is the result with no choice kept, and `floor` is the drift with all kept."""

        def explain(kept: Nodes, failed: Validation) -> Iterator[Errors]:
            self._predict_on(failed)
            yield {(): floor**2} | self._errors()

        return Search(costs, self._max_drift(first), explain, self._is_blind, effort, borders)

    def _run_search(self, search: Search, known: Mapping[Nodes, Validation]) -> tuple[Nodes, bool]:
        """Returns the choices to keep, and whether they passed a trial. If no set passed, all are kept."""
        found = self._trials.search(self._sought, search, self._plan, self._settings, known)
        return found.kept if found.is_met else Nodes(search.costs), found.is_met

    def _predict_on(self, result: Validation) -> None:
        """Adds a prediction on the input that fared worst in this result."""
        self._limit.require_time()
        samples = [*self._also_predicted, *self._settings.samples]
        # A task reads no padded position, and a model may be far more sensitive there than anywhere else.
        self._predictor.predict_on(self._predictor.worst_input(result, samples), skips_padding=result.is_judged_by_task)

    def _max_drift(self, result: Validation) -> float:
        """Returns the drift that corresponds to the limits by which this result was judged."""
        return self._judge.budget.drift_for(has_a_task=result.is_judged_by_task)
