"""Writing the report's pages from a run directory. Stale results are listed, and never shown."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from pdl1lib import files
from pdl1lib.run.privacy import Pseudonymizer, select_public_params
from pdl1lib.run.provenance import STATE, ProvenanceStore, initialize_run_directory
from pdl1lib.run.report.notebooks import render_notebook_cells
from pdl1lib.run.source_code import compute_library_digest

TITLES = {
    "01_tiling": "Tiling",
    "02_labels_splits": "Labels and splits",
    "03_milts_training": "Tile training",
    "04_slide_aggregation": "Slide aggregation",
    "05_evaluation": "Evaluation",
    "06_baselines_ablation": "Baselines and ablation",
    "07_heatmaps": "Heatmaps",
    "08_embeddings": "Embeddings",
    "09_tme_clinical": "Microenvironment",
    "10_pan_cancer": "Pan-cancer",
    "11_ihc_tps": "IHC: TPS",
    "12_ihc_correlation": "IHC: correlation",
}
KEY_FIGURES = (
    "05_performance",
    "05_cancer_types",
    "05_confounding",
    "05_folds",
    "06_differences",
    "07_heatmaps",
    "07_gallery",
)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pdl1lib.run.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def write_report(store: ProvenanceStore, failures: Mapping[str, str]) -> None:
    """Write `report/`, and beside it `id_key.csv`, which decodes its ids."""
    state_file = store.directory / STATE / "report.json"
    previous = files.read_json(state_file) if state_file.exists() else {"key": None, "files": []}
    statuses = {name: "failed" if name in failures else store.status(name) for name in TITLES | store.records}
    sources = [*Path(__file__).with_name("templates").iterdir(), *store.directory.glob("notebooks/*.ipynb")]
    fingerprints = sorted(map(files.fingerprint_path, sources))
    key = files.compute_digest([*map(vars, store.records.values())], statuses, fingerprints, compute_library_digest())
    report = _ReportWriter(store, statuses)
    if previous["key"] == key and all((report.directory / name).exists() for name in previous["files"]):
        return
    report.write()
    for name in set(previous["files"]) - report.written:
        (report.directory / name).unlink(missing_ok=True)
    files.write_json(state_file, {"key": key, "files": sorted(report.written)})


class _ReportWriter:
    def __init__(self, store: ProvenanceStore, statuses: dict[str, str]) -> None:
        self.store, self.statuses = store, statuses
        self.directory = store.directory / "report"
        self.simulated = store.params["simulate"] is not None
        inputs = {path for record in store.records.values() for path in record.uses}
        self.pseudonymizer = Pseudonymizer(initialize_run_directory(store.directory), self.simulated, inputs)
        self.done = [name for name, status in statuses.items() if status == "done"]
        self.written: set[str] = set()

    def write(self) -> None:
        captions = {name: text for done in self.done for name, text in self.store.records[done].captions.items()}
        for name in captions:
            self._write_webp(f"figures/{name}")
            self._copy_file(f"figures/{name}.pdf")
            if (source := self.store.directory / f"figures/{name}.csv").exists():
                files.write_csv(
                    self._register_path(f"figures/{name}.csv"),
                    self.pseudonymizer.pseudonymize_table(files.read_csv(source, text=True)),
                )
        cases = self._read_table("cases.csv")
        # A notebook run from JupyterLab leaves results but no executed copy that matches them.
        pages = [name for name in self.done if self.store.records[name].code and self._get_executed_path(name).exists()]
        context = {
            "study": self.store.params["name"],
            "simulated": self.simulated,
            "pages": {name: f"{name[:2]} {TITLES.get(name, name[3:])}" for name in pages},
            "has_cases": cases is not None,
        }
        for name in pages:
            cells = render_notebook_cells(self._get_executed_path(name), self.pseudonymizer)
            self._write_page(f"{name}.html", "notebook.html", context, title=context["pages"][name], cells=cells)
        if cases is not None:
            for name in cases.filter(["he", "heatmap", "tiles"]).stack().dropna():
                self._copy_file(name)
            rows = (
                self.pseudonymizer.pseudonymize_table(cases).astype(object).where(cases.notna(), "").to_dict("records")
            )
            self._write_page("cases.html", "cases.html", context, title="Cases", cases=rows)
        self._write_page(
            "index.html", "index.html", context, title="Summary", captions=captions, **self._build_summary(captions)
        )
        ids = {name for record in self.store.records.values() for name in record.ids}
        ids |= set() if cases is None else {*cases["patient_id"], *cases["slide_id"]}
        files.write_csv(self.store.directory / "id_key.csv", self.pseudonymizer.build_key_table(ids))

    def _build_summary(self, captions: Mapping[str, str]) -> dict[str, Any]:
        from pdl1lib.cohort import describe_labelling

        provenance = files.read_json(self.store.directory / "provenance.json")
        labels, slides = self._read_table("labels.csv"), self._read_table("slides.csv")
        metrics, labelling = (self.store.get_valid_output(name) for name in ("metrics.json", "labelling.json"))
        summary = {
            "metrics": metrics and files.read_json(metrics),
            "rule": labelling and describe_labelling(files.read_json(labelling)),
            "key_figures": [name for name in KEY_FIGURES if name in captions] or list(captions)[:4],
            "stages": [
                (
                    f"{name[:2]} {TITLES.get(name, name[3:])}",
                    self.pseudonymizer.redact_text(status),
                    provenance["stages"].get(name, {}).get("seconds"),
                )
                for name, status in self.statuses.items()
            ],
            "provenance": provenance,
            "params": select_public_params(self.store.params),
        }
        if (cohort := self._read_table("cohort.csv")) is not None and "cancer_type" in cohort:
            summary["cancer_type_count"] = cohort["cancer_type"].nunique()
        if labels is not None:
            summary["patients"] = {"all": len(labels), "high": labels["label"].sum()}
        if slides is not None:
            requested = slides[~slides["status"].str.startswith("excluded")]
            unusable = self.pseudonymizer.pseudonymize_table(requested[requested["status"] != "ok"])
            summary["slides"] = {
                "all": len(requested),
                "usable": len(requested) - len(unusable),
                "tiles": requested["n_tiles"].sum(),
            }
            summary["unusable"] = unusable["status"].value_counts().head(10).to_dict()
        return summary

    def _read_table(self, name: str) -> pd.DataFrame | None:
        path = self.store.get_valid_output(name)
        return None if path is None else files.read_csv(path)

    def _get_executed_path(self, notebook: str) -> Path:
        return self.store.directory / "notebooks" / f"{notebook}.ipynb"

    def _write_page(self, name: str, template: str, context: Mapping[str, Any], **content: Any) -> None:
        files.write_text(
            self._register_path(name), _TEMPLATES.get_template(template).render(context, page=name, **content)
        )

    def _copy_file(self, name: str) -> None:
        if (source := self.store.directory / name).exists():
            with files.replace_atomically(self._register_path(name)) as temporary:
                shutil.copyfile(source, temporary)

    def _write_webp(self, figure: str) -> None:
        """As PNG, tissue images would be half of the report's size."""
        from PIL import Image

        if (source := self.store.directory / f"{figure}.png").exists():
            with files.replace_atomically(self._register_path(f"{figure}.webp")) as temporary:
                Image.open(source).convert("RGB").save(temporary, quality=90, method=1)

    def _register_path(self, name: str) -> Path:
        self.written.add(name)
        return self.directory / name
