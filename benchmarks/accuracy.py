"""The tables of docs/accuracy.md for the colorectal cohort: python -m benchmarks.accuracy. It resumes if stopped."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

from pdl1lib import stats
from pdl1lib.datasets.streaming import get_table_sources
from pdl1lib.files import read_csv, read_json
from pdl1lib.inference.registry import get_method_title
from pdl1lib.inference.slide_model import SlideModel
from pdl1lib.models import hardware
from pdl1lib.run.batch import run_studies

PARAMS = Path(__file__).parents[1] / "params"
DEFAULT = "crc_tiles"
STUDIES = {DEFAULT: "", "crc_paper": ", the paper's recipe"}
DESIGNS = {"random": False, "site": True}


def main(out: Annotated[Path, typer.Option(help="Where the four runs go.")] = Path("runs/accuracy")) -> None:
    for study in STUDIES:
        for design, preserved in DESIGNS.items():
            directory, notebooks = out / f"{study}_{design}", ["01", "02", "03", "04", "05", "06"]
            (outcome,) = run_studies([PARAMS / f"{study}.yaml"], {"site_preserved": preserved}, directory, notebooks)
            if outcome.failures:
                raise SystemExit(f"{directory}: {outcome.failures}")
    print_tables(out)


def print_tables(out: Path) -> None:
    aucs = {design: pd.DataFrame(_compare_with_default(out, design)).set_index("method") for design in DESIGNS}
    print(pd.concat(aucs, axis=1).to_string(na_rep=""))
    precisions = ["fp32", "int8"] if hardware.supports_int8() else []
    rows = [_measure_precision_effect(out / f"{study}_random", one) for study in STUDIES for one in precisions]
    if rows:
        print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3f}".format))


def _compare_with_default(out: Path, design: str) -> Iterator[dict[str, str]]:
    default = read_csv(out / f"{DEFAULT}_{design}/predictions.csv").set_index("patient_id")
    for study, suffix in STUDIES.items():
        directory = out / f"{study}_{design}"
        measured = read_json(directory / "metrics.json")
        scores = read_csv(directory / "predictions.csv").assign(method=get_method_title(measured["study"]["method"]))
        if (directory / "baseline_predictions.csv").exists():
            scores = read_csv(directory / "baseline_predictions.csv")
        for method, rows in scores.groupby("method", sort=False):
            own = rows.set_index("patient_id").loc[default.index]
            pd.testing.assert_frame_equal(own[["label", "fold"]], default[["label", "fold"]])
            row = {
                "method": f"{method}{suffix}",
                "AUC": _format_estimate(stats.estimate_auc(own["label"], own["score"])),
            }
            if not own["score"].equals(default["score"]):
                row["ΔAUC"] = _format_estimate(
                    stats.compare_auc(own["label"], default["score"], own["score"]).difference
                )
            yield row
    checks = read_json(out / f"{DEFAULT}_{design}/metrics.json")["confounding"]
    for key, name in (("site", "Site alone"), ("tile_count", "Tile count alone")):
        auc, delta = (_format_estimate(stats.Estimate(**checks[key][part])) for part in ("auc", "lead"))
        yield {"method": name, "AUC": auc, "ΔAUC": delta}


def _measure_precision_effect(directory: Path, precision: str) -> dict[str, Any]:
    """Score every patient again from pixels, with the model of the fold that held them out."""
    model, before = (
        SlideModel.load(directory / "model"),
        read_csv(directory / "predictions.csv").set_index("patient_id"),
    )
    slides = read_csv(directory / "cohort.csv").merge(read_csv(directory / "slide_scores.csv")[["slide_id", "fold"]])
    for fold, table in slides.groupby("fold"):
        fold_model = model.select_fold(fold)
        results = [fold_model.predict(source.path, source.mpp, precision) for source in get_table_sources(table)]
        slides.loc[table.index, "score"] = [result.score for result in results]
    after = slides.groupby("patient_id")["score"].mean()[before.index]
    thresholds = np.array([calibrator.threshold for calibrator in model.calibrators])[before["fold"]]
    change = (after - before["score"]).abs()
    return {
        "method": model.method,
        "precision": precision,
        "AUC": stats.compute_auc(before["label"], after),
        "AUC at auto": stats.compute_auc(before["label"], before["score"]),
        "mean change": change.mean(),
        "largest": change.max(),
        "SD of scores": before["score"].std(),
        "calls changed": int(((after >= thresholds) != before["prediction"]).sum()),
    }


def _format_estimate(value: stats.Estimate) -> str:
    return f"{value.estimate:.2f} ({value.low:.2f} to {value.high:.2f})"


if __name__ == "__main__":
    typer.run(main)
