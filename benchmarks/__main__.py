"""Time pdl1lib and its peer in turn: python -m benchmarks FOLDER_OF_TILES. Nothing else should be running."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import bootstrap, commands, notebooks, training
from benchmarks.reading import time_reading
from benchmarks.slides import build_slides
from benchmarks.tables import print_table
from pdl1lib.models import hardware
from pdl1lib.models.encoders import load_encoder
from pdl1lib.params.models import RESNET34

WORK = Path(__file__).parent / "work"


def main(
    tiles: Annotated[Path, typer.Argument(help="Real H&E tiles, from which the slides are built.")],
    only: Annotated[str, typer.Option(help="Parts to run, such as peer,reading.")] = "",
    peer_tiles: Annotated[int, typer.Option(help="Tiles on which the tuned peer is timed.")] = 600,
    peer_env: Annotated[Path, typer.Option(help="LazySlide's environment; made if absent.")] = WORK / "peer",
    work: Path = WORK,
) -> None:
    slides = build_slides(tiles, work)
    parts: dict[str, Callable[[], Iterable[dict[str, Any]]]] = {
        "peer": lambda: commands.compare_with_peer(slides, work, commands.get_peer_python(peer_env), peer_tiles),
        "reading": lambda: _time_readers(slides),
        "epoch": lambda: training.time_epoch(load_encoder(RESNET34), slides["20x_jpeg"], work, 384, 64),
        "bootstrap": bootstrap.time_bootstrap,
        "help": notebooks.time_help,
        "index": lambda: training.measure_index_memory(slides["20x_jpeg"], work),
        "resection": lambda: commands.measure_resection_memory(slides, work),
        "commands": lambda: commands.time_command_growth(slides["biopsy"], work),
        "notebooks": lambda: notebooks.time_notebook_growth(work),
    }
    if unknown := set(only.split(",")) - {"", *parts}:
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(parts)}")
    print(hardware.describe_device())
    for name in only.split(",") if only else parts:
        print_table(name, parts[name]())


def _time_readers(slides: dict[str, Path]) -> Iterator[dict[str, Any]]:
    for name, path in slides.items():
        timed = time_reading(path)
        rates = {"tiles/s": timed.rate, "OpenSlide": timed.openslide_rate, "x": timed.rate / timed.openslide_rate}
        rates["x at the ceiling"] = timed.ceiling / timed.openslide_rate
        yield {"slide": name, **rates, "start-up s": timed.start_up_s, "pixel difference": timed.mean_difference}


if __name__ == "__main__":
    typer.run(main)
