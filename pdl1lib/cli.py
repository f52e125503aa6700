"""The `pdl1` command. Each subcommand imports what it needs, so that --help is instant."""

import gc
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from pdl1lib.errors import DISK_FULL, NO_SPACE, InputError, Pdl1Error

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer(
    help="Read PD-L1 from pathology slides. For research, not for diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Precision(StrEnum):
    auto = "auto"
    fp32 = "fp32"
    int8 = "int8"


SlidesArgument = Annotated[
    list[Path], Argument(metavar="SLIDE...", help="Slide files, images or directories of tiles.")
]
OutOption = Annotated[Path, Option(metavar="DIR", help="The output directory.")]
MppOption = Annotated[float | None, Option(help="True microns per pixel, for files that lack it or state it wrongly.")]
PrecisionOption = Annotated[Precision, Option(help="auto is half precision where the hardware has it.")]
command_with_overrides = app.command(
    context_settings={"ignore_unknown_options": True}, options_metavar="[OPTIONS] [-p KEY VALUE]..."
)


@command_with_overrides
def run(
    arguments: Annotated[list[str], Argument(metavar="PARAMS...", help="Params files, one a study.")],
    only: Annotated[str, Option(metavar="01,02", help="Run only these notebooks.")] = "",
    out: Annotated[Path | None, Option(metavar="DIR", help="The run directory, or their parent.")] = None,
) -> None:
    """Run a study's notebooks and write its report.

    Valid results are kept. -p overrides a parameter, as in -p threshold median -p tiling.tile_px 224.
    """
    with _exit_on_error():
        from pdl1lib.run.batch import run_studies

        outcomes = run_studies(*_split_overrides(arguments), out, only.split(",") if only else ())
    for outcome in outcomes:
        if len(outcomes) > 1:
            typer.echo(f"{outcome.name:<24} {'FAILED' if outcome.failures else 'ok':<7} {outcome.directory}")
        for stage, cause in outcome.failures.items():
            typer.echo(f"Error in {stage}: {cause}", err=True)
    if (report := outcomes[-1].directory / "report" / "index.html").exists():
        typer.echo(report)
    raise typer.Exit(any(outcome.failures for outcome in outcomes))


@app.command()
def predict(
    model_dir: Annotated[Path, Argument(help="A run's model, tps_model or baselines/NAME directory.")],
    slides: SlidesArgument,
    out: OutOption,
    mpp: MppOption = None,
    precision: PrecisionOption = Precision.auto,
) -> None:
    """Score new slides with a saved model. Slides that are finished in --out are skipped."""
    with _exit_on_error(), _interrupt_on_signals():
        with _disable_gc():
            _print_device()
            from pdl1lib.inference.commands import predict

        table = predict(model_dir, slides, out, mpp, precision.value)
    if table["simulated_model"].any():
        typer.echo("The model was trained on simulated data: its scores mean nothing on real slides.", err=True)
    _report_and_exit(table, out / "predictions.csv")


@app.command()
def embed(
    slides: SlidesArgument,
    out: OutOption,
    encoder: Annotated[
        str, Option(metavar="ID", help="Hub id, local directory, or ctranspath.")
    ] = "timm/resnet34.tv_in1k",
    mpp: MppOption = None,
    precision: PrecisionOption = Precision.auto,
    tile_um: Annotated[float, Option(min=1, help="Tile width in microns.")] = 128,
    tile_px: Annotated[int, Option(min=32, max=2048, help="Tile width in pixels.")] = 256,
) -> None:
    """Write each slide's tile features, in Trident's layout. Slides that are finished in --out are skipped."""
    with _exit_on_error(), _interrupt_on_signals():
        with _disable_gc():
            _print_device()
            from pdl1lib.inference.commands import embed
            from pdl1lib.params.tiling import Tiling

        table = embed(slides, out, encoder, Tiling(tile_um=tile_um, tile_px=tile_px), mpp, precision.value)
    _report_and_exit(table, out / "slides.csv")


@command_with_overrides
def fetch(
    arguments: Annotated[list[str], Argument(metavar="PARAMS...", help="Params files of cancer types.")],
    manifest_only: Annotated[bool, Option("--manifest-only", help="Stop before the slides.")] = False,
    patients: Annotated[int | None, Option(min=1, help="Only this many patients, for a trial.")] = None,
) -> None:
    """Download a TCGA cohort's tables and slides from the GDC."""
    with _exit_on_error():
        from pdl1lib.cohort.fetch import fetch
        from pdl1lib.run.params_files import load_params

        paths, overrides = _split_overrides(arguments)
        for params in [load_params(path, overrides) for path in paths]:
            fetch(params, manifest_only, patients)


@app.command()
def init(directory: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Make a working copy of the notebooks and params. Files that exist are kept."""
    with _exit_on_error():
        from pdl1lib.files import get_bundled_directory

        def copy_if_new(source: str, target: str) -> None:
            if not Path(target).exists():
                shutil.copyfile(source, target)

        for name in ("notebooks", "params", "data_manifests"):
            ignore = shutil.ignore_patterns(".*")
            shutil.copytree(
                get_bundled_directory(name), directory / name, False, ignore, copy_if_new, dirs_exist_ok=True
            )
    typer.echo(f"Next: pdl1 run {directory / 'params' / 'demo.yaml'}")


def _split_overrides(arguments: list[str]) -> tuple[list[Path], dict[str, Any]]:
    """Typer has no option that takes two values and repeats."""
    from pdl1lib.run.params_files import parse_override

    paths, overrides = [], {}
    while arguments:
        argument, *arguments = arguments
        if argument == "-p" and len(arguments) >= 2:
            key, value, *arguments = arguments
            overrides[key] = parse_override(value)
        elif argument.startswith("-"):
            raise InputError(f"Unknown option {argument}. Write -p KEY VALUE, and see --help for the options.")
        else:
            paths.append(Path(argument))
    if not paths:
        raise InputError("Name at least one params file.")
    return paths, overrides


def _report_and_exit(table: "pd.DataFrame", path: Path) -> None:
    failed = table[~table["status"].isin(["ok", "review"])]
    for row in table[table["status"] != "ok"].to_dict("records"):
        reason = f" ({row['flags']})" if row["status"] == "review" and "flags" in row else ""
        kept = " Its earlier result is kept." if isinstance(row["rerun_error"], str) else ""
        typer.echo(f"{row['slide_id']}: {row['status']}{reason}{kept}", err=True)
    typer.echo(path)
    raise typer.Exit(len(failed) > 0)


def _print_device() -> None:
    from pdl1lib.models import hardware

    typer.echo(f"Device: {hardware.describe_device()}", err=True)


@contextmanager
def _interrupt_on_signals() -> Iterator[None]:
    """SIGTERM, which schedulers send, acts as Ctrl-C. A second signal ends the process without cleanup."""
    signal_numbers = signal.SIGINT, signal.SIGTERM

    def raise_interrupt(*_: object) -> None:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    previous_handlers = {number: signal.signal(number, raise_interrupt) for number in signal_numbers}
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("Interrupted. Finished slides are kept; run the same command to resume.", err=True)
        raise typer.Exit(128 + signal.SIGINT) from None
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def _disable_gc() -> Iterator[None]:
    """For importing torch, whose many objects the garbage collector would search for over a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except (Pdl1Error, OSError) as error:
        typer.echo(f"Error: {DISK_FULL if NO_SPACE in str(error) else error}", err=True)
        raise typer.Exit(1) from None
