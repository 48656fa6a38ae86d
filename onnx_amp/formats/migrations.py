"""Brings the content of a stored file up to today's version, before it is checked against its records.

A migration passes on whatever it does not understand, so that the check can name the mistake.

Two things of release 0.1.0 need more than the file's content, and so lie elsewhere. `graph.prepare.first_fingerprint`
needs the graph of a plan, and `pipeline.ownership` needs the files beside a report.
"""

from typing import Any


def migrate_plan(content: Any) -> Any:
    """Version 1 named one `eight_bit` type for the whole plan. In version 2, each operand has its own scheme."""
    if not isinstance(content, dict):
        return content
    plan = dict(content)
    name = plan.pop("eight_bit", None)  # A report still has this key in version 2, where `scheme` implies it.
    if plan.get("version", 1) != 1:
        return plan
    if isinstance(plan.get("nodes"), dict):
        plan["scheme"] = name
        plan["nodes"] = {node: _with_schemes(entry, name) for node, entry in plan["nodes"].items()}
    return plan | {"version": 2}


def _with_schemes(entry: Any, name: str | None) -> Any:
    """An activation had one scale, and a layer's weights had one for each channel. An Add has no weights.

    Equalising was a part of the quantisation, and was called smoothing.
    """
    if not isinstance(entry, dict) or not isinstance(entry.get("quantisation"), dict):
        return entry
    has_weights = name and entry.get("op") != "Add"
    schemes = {"activation": name, "weights": f"{name} per channel" if has_weights else None}
    quantisation = schemes | entry["quantisation"]
    equalising = quantisation.pop("smoothing", ())
    return entry | {"equalising": equalising, "quantisation": quantisation}


def migrate_validation(content: Any) -> Any:
    """A report of the first release told an emulated run only by the name of its runtime."""
    if isinstance(content, dict) and "emulated" not in content:
        return content | {"emulated": str(content.get("runtime")).startswith("emulated")}
    return content


def migrate_timing(content: Any) -> Any:
    """A report of the first release named the GPU only inside `runtime`."""
    if isinstance(content, dict) and "gpu" not in content:
        return content | {"gpu": str(content.get("runtime")).partition(" on ")[2]}
    return content
