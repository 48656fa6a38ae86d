"""Brings the content of a stored file up to today's version, before it is checked against its records.

A migration passes on whatever it does not understand, so that the check can name the mistake.

Two things of release 0.1.0 need more than the file's content, and so lie elsewhere. `graph.prepare.first_fingerprint`
needs the graph of a plan, and `pipeline.ownership` needs the files beside a report.
"""

from typing import Any


def migrate_plan(content: Any) -> Any:
    """Gives each operand its own scheme. Version 1 named one `eight_bit` type for the whole plan."""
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
    """Converts one node's entry.

    In version 1, an activation had one scale, a layer's weights had one for each channel, and an Add had no weights.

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
    """Adds `emulated`, which a report of the first release showed only in the name of its runtime."""
    if isinstance(content, dict) and "emulated" not in content:
        return content | {"emulated": str(content.get("runtime")).startswith("emulated")}
    return content


def migrate_timing(content: Any) -> Any:
    """Adds `gpu`, which a report of the first release named only inside `runtime`."""
    if isinstance(content, dict) and "gpu" not in content:
        return content | {"gpu": str(content.get("runtime")).partition(" on ")[2]}
    return content
