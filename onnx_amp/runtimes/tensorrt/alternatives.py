"""Finds the graphs that can stand in for one that does not build.

Optimum writes a decoder twice: as separate graphs, and merged into one that switches between them.
"""

from collections.abc import Collection, Mapping

import onnx_ir as ir


def stand_ins(graph: str, built: Collection[str], models: Mapping[str, ir.Model]) -> list[str]:
    """Returns the built graphs of the other form that together do this one's work, or none if it is needed itself."""
    model = models[graph]
    switches, outputs = _switch_inputs(model), _output_names(model)
    other_form = [name for name in built if bool(_switch_inputs(models[name])) != bool(switches)]
    others = [name for name in other_form if _output_names(models[name]) & outputs]
    taken = {value.name for name in others for value in models[name].graph.inputs} | switches
    given = {output for name in others for output in _output_names(models[name])}
    is_covered = {value.name for value in model.graph.inputs} <= taken and outputs <= given
    # One separate graph is only a part of the merged one, whatever its inputs are.
    return others if is_covered and len(others) >= (2 if switches else 1) else []


def _switch_inputs(model: ir.Model) -> set[str | None]:
    """Returns the inputs that choose an If's branch. Only a merged graph has any."""
    conditions = (node.inputs[0] for node in model.graph if node.op_type == "If")
    return {value.name for value in conditions if value and value.is_graph_input()}


def _output_names(model: ir.Model) -> set[str | None]:
    return {value.name for value in model.graph.outputs}
