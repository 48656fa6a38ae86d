"""Says why nodes stayed in FP32, with thousands of decisions folded into a few lines."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from onnx_amp.formats.plan import Plan, Rule
from onnx_amp.options.choices import Precision

# Reasons that differ only in a measured figure or a quoted name are one reason.
_PARTICULARS = re.compile(r"(?<!\w)'[^']*'(?!\w)|(?<![\w.])-?\d[\d,]*(\.\d+)?(e[-+]?\d+)?")


@dataclass
class ReasonGroup:
    """Counts the op types and the wordings of the nodes that stayed in FP32 for one reason."""

    ops: Counter[str] = field(default_factory=Counter)
    wordings: Counter[str] = field(default_factory=Counter)

    @property
    def reason(self) -> str:
        commonest = self.wordings.most_common(1)[0][0]
        return f"{commonest} (and the like)" if len(self.wordings) > 1 else commonest


def fp32_reasons(plan: Plan) -> list[ReasonGroup]:
    """Groups the FP32 nodes by reason.

    The strongest rule comes first, so that a measured overflow comes before a mere neighbour.
    """
    groups: defaultdict[tuple[Rule, str], ReasonGroup] = defaultdict(ReasonGroup)
    for decision in plan.nodes.values():
        if decision.precision is Precision.FP32:
            group = groups[decision.rule, _PARTICULARS.sub("#", decision.reason)]
            group.ops[decision.op] += 1
            group.wordings[decision.reason] += 1
    strength = list(Rule)
    return [groups[key] for key in sorted(groups, key=lambda k: (strength.index(k[0]), -groups[k].ops.total()))]
