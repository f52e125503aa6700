"""Opening a saved model of either kind."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pdl1lib.inference.slide_model import SlideModel
from pdl1lib.models.store import read_card

if TYPE_CHECKING:
    from pdl1lib.inference.tps_model import TpsModel


def load_model(directory: Path | str, method: Any = None, tile_statistics: Any = None) -> "SlideModel | TpsModel":
    """Load an H&E or a TPS model, such as a run's `model`, `baselines/NAME` or `tps_model` directory.

    Code is never saved. A model of your own method needs an instance of it as `method`, and a MILTS model with
    replaced statistics needs that function as `tile_statistics`.
    """
    directory = Path(directory).expanduser()
    if read_card(directory)["kind"] == "tps":
        from pdl1lib.inference.tps_model import TpsModel

        return TpsModel(directory)
    return SlideModel.load(directory, method, tile_statistics)
