"""`pdl1 fetch`: from a cancer type's params to the tables and slides that they name."""

import tempfile
from collections import Counter
from pathlib import Path

import filelock
import httpx
import pandas as pd

from pdl1lib.cohort.barcodes import get_patient_id, parse_barcode
from pdl1lib.cohort.cancer_types import get_tcga_project
from pdl1lib.cohort.downloads import (
    Destinations,
    DownloadLog,
    check_disk_space,
    count_missing_bytes,
    download_files,
    format_size,
    resolve_destinations,
)
from pdl1lib.cohort.expression import read_star_counts
from pdl1lib.cohort.filters import OTHER_PREPARATION
from pdl1lib.cohort.gdc import GdcClient, GdcFile
from pdl1lib.cohort.locate import strip_extension
from pdl1lib.cohort.manifest import read_slides
from pdl1lib.cohort.samples import UNUSED, get_sample_rank
from pdl1lib.cohort.tables import read_table
from pdl1lib.errors import InputError
from pdl1lib.files import compute_digest, write_csv
from pdl1lib.params.cohort import CohortParams

_PREPARATIONS = {"Diagnostic Slide": "FFPE", "Tissue Slide": "frozen"}
_TIMEOUT_S = 120


def fetch(params: CohortParams, manifest_only: bool = False, patients: int | None = None) -> None:
    """Write the slide and expression tables that `params` name, and download the slides.

    `manifest_only` stops before the slides. `patients` limits everything to a seeded sample of that many.
    """
    if not (isinstance(params.cancer_type, str) and params.slides and params.expression):
        raise InputError(
            "`pdl1 fetch` needs one `cancer_type`, and the `slides` and `expression` tables to write. "
            "Start from a cancer type's params, such as params/coad.yaml."
        )
    if patients is not None and patients < 1:
        raise InputError("The limit on patients must be 1 or more.")
    params.slides.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            filelock.FileLock(params.slides.with_name(f".{params.slides.name}.lock"), timeout=0),
            httpx.Client(timeout=_TIMEOUT_S, follow_redirects=True) as http,
        ):
            client, project = GdcClient(params.fetch, http), get_tcga_project(params.cancer_type)
            _fetch_project(client, params, project, (params.slides, params.expression), manifest_only, patients)
    except filelock.Timeout as error:
        raise InputError(f"Another `pdl1 fetch` is writing {params.slides}. Wait for it to end.") from error


def _fetch_project(
    client: GdcClient,
    params: CohortParams,
    project: str,
    tables: tuple[Path, Path],
    manifest_only: bool,
    limit: int | None,
) -> None:
    slide_table, expression_table = tables
    slide_directory = params.slide_folder or slide_table.parent
    counts_directory = expression_table.parent / "star_counts"
    manifest = slide_table.with_suffix(".gdc_manifest.txt")
    log = DownloadLog(slide_table.with_suffix(".fetch.json"))
    for table in (*tables, manifest):
        log.check_overwrite(table)

    get_release = client.get_release()
    images = client.list_files(cases__project__project_id=project, data_type="Slide Image")
    counts = client.list_files(
        cases__project__project_id=project,
        data_type="Gene Expression Quantification",
        analysis__workflow_type="STAR - Counts",
    )
    images = [file for file in images if parse_barcode(file.name)]
    counts = [file for file in counts if parse_barcode(file.entity) and get_sample_rank(file.entity) < UNUSED]
    if not images or not counts:
        raise InputError(
            f"The GDC lists {len(images)} slides and {len(counts)} tumour expression files for {project}. "
            "Set `cancer_type` to a TCGA code, such as COAD."
        )
    _fetch_published_tables(client, params)

    listing = _build_slide_table(images, project)
    selected_patients, requested_file_ids = _select_patients(
        listing, params, {get_patient_id(file.entity) for file in counts}, limit
    )
    slides = resolve_destinations([file for file in images if file.id in requested_file_ids], slide_directory)
    expression = resolve_destinations(
        [file for file in counts if get_patient_id(file.entity) in selected_patients], counts_directory
    )
    print(f"{project}, {get_release}: {len(selected_patients):,} patients")
    print(_format_download_summary("expression files", expression))
    print(_format_download_summary("slides", slides) + (" when run without --manifest-only" if manifest_only else ""))
    required_bytes = Counter({counts_directory: count_missing_bytes(expression)})
    required_bytes[slide_directory] += 0 if manifest_only else count_missing_bytes(slides)
    check_disk_space(required_bytes)

    download_files(client, expression, log, "expression files")
    log.content["release"] = get_release
    log.write_table(expression_table, _build_expression_table(expression, params.gene))
    log.write_table(slide_table, listing[listing.patient_id.isin(selected_patients)] if limit else listing)
    rows = [(file.id, file.name, file.md5, file.size, "released") for file in slides]
    log.write_table(manifest, pd.DataFrame(rows, columns=["id", "filename", "md5", "size", "state"]))
    print(f"Wrote {slide_table}, {expression_table} and, for gdc-client, {manifest}")
    if not manifest_only:
        download_files(client, slides, log, "slides")
        print(f"All {len(slides):,} slides are in {slide_directory}")


def _build_slide_table(images: list[GdcFile], project: str) -> pd.DataFrame:
    """Slides of both preparations, because the cut-off and the split are made on all of them."""
    names = pd.Series([file.name for file in images])
    barcodes = names.map(lambda name: name.partition(".")[0])
    table = {
        "slide_id": barcodes.mask(barcodes.duplicated(keep=False), names.map(strip_extension)),
        "patient_id": names.map(get_patient_id),
        "filename": [file.get_destination(Path()).name for file in images],
        "cancer_type": project.removeprefix("TCGA-"),
        "preparation": [_PREPARATIONS.get(file.strategy) for file in images],
        "file_id": [file.id for file in images],
    }
    return pd.DataFrame(table).sort_values("slide_id")


def _select_patients(
    listing: pd.DataFrame, params: CohortParams, sequenced: set[str], limit: int | None
) -> tuple[set[str], set[str]]:
    """The study's patients, and the file ids of the slides that a run will read."""
    with tempfile.TemporaryDirectory() as directory:
        write_csv(Path(directory, "gdc_slides.csv"), listing)
        slides = read_slides(params.model_copy(update={"slides": Path(directory, "gdc_slides.csv")}))
    slides = slides[slides.patient_id.isin(sequenced) & slides.excluded.isin(["", OTHER_PREPARATION])]
    used = slides[slides.excluded == ""]
    if used.empty:
        raise InputError("No patient has both a slide and expression. Check `preparation` and `where`.")
    shuffled = sorted(set(used.patient_id), key=lambda patient: compute_digest("trial", params.seed, patient))
    selected_patients = set(shuffled[:limit] if limit else slides.patient_id)
    return selected_patients, set(used.file_id[used.patient_id.isin(selected_patients)])


def _build_expression_table(destinations: Destinations, gene: str) -> pd.DataFrame:
    file_counts = Counter(file.entity for file in destinations)  # a few aliquots were sequenced twice
    rows = [
        (
            file.entity if file_counts[file.entity] == 1 else f"{file.entity}.{file.id}",
            read_star_counts(path, gene),
        )
        for file, path in destinations.items()
    ]
    return pd.DataFrame(sorted(rows), columns=["sample_id", gene])


def _fetch_published_tables(client: GdcClient, params: CohortParams) -> None:
    """Get each absent table that the list of sources has an id for, and say how to get the others."""
    listed = read_table(params.fetch.sources).fillna("").to_dict("records") if params.fetch.sources else []
    sources = {source["file"]: source for source in listed}
    for key in ("patient_tables", "immune", "clinical"):
        for path in (path for path in getattr(params, key) if not path.exists()):
            source, cause = sources.get(path.name, {}), "no confirmed address is known"
            if source.get("gdc_id"):
                try:
                    client.download_unlisted(source["gdc_id"], path, _validate_published_table)
                    print(f"Fetched {path.name} ({source['citation']})")
                    continue
                except InputError as error:
                    cause = str(error).partition(". ")[0]
            origin = source.get("citation") or "its authors"
            advice = (
                f"{path.name} was not fetched: {cause}. Get it from {origin} "
                f"and save it as {path}, or change `{key}` in the params."
            )
            if key == "patient_tables":  # these decide who is in the cohort
                raise InputError(advice)
            print(advice)


def _validate_published_table(path: Path) -> None:
    if not read_table(path).head().map(lambda cell: bool(parse_barcode(str(cell)))).any(axis=None):
        raise InputError("the response was not a table of TCGA patients")


def _format_download_summary(description: str, destinations: Destinations) -> str:
    present = sum(path.exists() for path in destinations.values())
    size = format_size(count_missing_bytes(destinations))
    return f"  {len(destinations):,} {description}, {present:,} already here: {size} to download"
