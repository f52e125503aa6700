"""Preparing the run directory and the simulated inputs of a study."""

from pathlib import Path
from typing import cast

from pdl1lib.cache import get_cache_path
from pdl1lib.errors import InputError
from pdl1lib.files import read_json
from pdl1lib.run.params_files import find_inputs, merge_values, validate_params
from pdl1lib.run.provenance import initialize_run_directory
from pdl1lib.run.schema import Params

SLIDE_INPUTS = {"slides", "external", "ihc_pairs", "tps.slides", "tps.patches"}


def prepare_run(params: Params) -> Params:
    """Initialize the run directory. If the study is simulated, generate its inputs and point the parameters at them."""
    run_directory = cast(Path, params.out)
    if params.model and params.model.is_relative_to(run_directory):
        raise InputError(
            "`model` lies in this run's own directory, whose results would be replaced. Set `out` or --out."
        )
    if params.simulate is not None:
        _check_simulation(params, run_directory)
    initialize_run_directory(run_directory)
    if params.simulate is None:
        return params
    from pdl1lib.simulate import simulate_study

    simulated_inputs = simulate_study(
        params.simulate, get_cache_path(params.cache or run_directory / "cache", "simulated", params.simulate)
    )
    return validate_params(merge_values(simulated_inputs, params.model_dump(exclude_unset=True)))


def _check_simulation(params: Params, run_directory: Path) -> None:
    """A simulated study shows ids uncoded and is labelled as simulated, so it must not include real patients."""
    inputs = set(find_inputs(params.model_dump())) & SLIDE_INPUTS
    if inputs:
        raise InputError(
            f"`simulate` cannot be combined with `{min(inputs)}`. For your own data, use a params file without "
            "`simulate`; in a notebook, set `params_file = None`."
        )
    provenance = run_directory / "provenance.json"
    if provenance.is_file() and read_json(provenance)["params"]["simulate"] is None:
        raise InputError(
            f"{run_directory} holds a study of your own data, which a simulated study would overwrite. "
            "Name that study's `params_file` or `slides`, or choose another `name` or `out`."
        )
