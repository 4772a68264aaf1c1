"""Checks of the finished sections for unsuitable search bounds or input."""

from collections.abc import Mapping

import numpy as np

from spits_apps.ncrs.options import StackOptions
from spits_apps.ncrs.types import Float32Array


def check_search_bounds(
    sections: Mapping[str, Float32Array], options: StackOptions, is_in_feet: bool
) -> list[str]:
    """Return a warning for each search bound that holds over 25% of the coherent energy."""
    coherent_energy = sections["stack"].astype(np.float64) ** 2 * sections["coherence"]
    if not coherent_energy.any():
        return ["The sections are empty: the traces hold no signal in the range searched."]
    velocity = sections["velocity"]
    max_velocity_advice = (
        "--max-velocity; raise it, unless the input is already corrected for moveout"
    )
    if options.units == "auto" and not is_in_feet:
        max_velocity_advice += " or is in feet (use --units feet)"
    masks_by_advice = {
        max_velocity_advice: velocity > 0.98 * options.max_velocity,
        "--min-velocity; lower it": velocity < 1.02 * options.min_velocity,
    }
    if "angle" in sections and options.max_angle:
        is_at_max_angle = np.abs(sections["angle"]) > 0.98 * options.max_angle
        masks_by_advice["--max-angle; raise it, or check --v0"] = is_at_max_angle
    warnings = []
    for advice, is_at_bound in masks_by_advice.items():
        fraction = coherent_energy[is_at_bound].sum() / coherent_energy.sum()
        if fraction > 0.25:
            warnings.append(f"{fraction:.0%} of the coherent energy lies at {advice}.")
    return warnings
