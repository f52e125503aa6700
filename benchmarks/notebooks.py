"""Each notebook at the demo's size and at ten times that, and a rerun with nothing to do."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.commands import PDL1, run_command
from pdl1lib.files import read_json
from pdl1lib.run.params_files import load_params

DEMO = Path(__file__).parents[1] / "params" / "demo.yaml"
COUNTS = ("patients", "external_patients", "ihc_pairs", "tps_annotated", "tps_scored")
# What is measured is growth with the cohort. Early stopping would blur it, and the networks' own time would hide it.
SHORT = dict.fromkeys(("milts.epochs", "milts.aggregator_epochs", "mil.epochs", "tps.epochs"), 1)
SHORT |= {"tiling.tile_px": 32, "tps.patch_px": 32}


def time_notebook_growth(work: Path) -> Iterator[dict[str, Any]]:
    seconds = []
    for factor in (1, 10):
        out, simulate = work / f"demo_x{factor}", load_params(DEMO).simulate
        shutil.rmtree(out, ignore_errors=True)
        changes = {f"simulate.{name}": factor * getattr(simulate, name) for name in COUNTS}
        arguments = [argument for pair in (changes | SHORT).items() for argument in ("-p", *pair)]
        first, again = (run_command(PDL1, "run", DEMO, "--out", out, *arguments).seconds for _ in range(2))
        stages = {name: stage["seconds"] for name, stage in read_json(out / "provenance.json")["stages"].items()}
        seconds.append(stages | {"whole run, with simulation": first, "rerun": again})
    for name, small in seconds[0].items():
        yield {"step": name, "seconds": small, "seconds at 10x": seconds[1][name], "growth": seconds[1][name] / small}


def time_help() -> Iterator[dict[str, Any]]:
    yield {"command": "pdl1 --help", "seconds": sorted(run_command(PDL1, "--help").seconds for _ in range(5))[2]}
