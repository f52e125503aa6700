"""Open slides, find tissue, lay the grid and decode tiles."""

from pdl1lib.names import derive_slide_id, derive_slide_ids, is_feature_file
from pdl1lib.slides.features import read_features, write_features
from pdl1lib.slides.geojson import write_tile_geojson
from pdl1lib.slides.grid import TileGrid, lay_grid, rasterize_values
from pdl1lib.slides.pack import PackedTiles, TilePack, write_pack
from pdl1lib.slides.slide import Slide, Thumbnail, open_slide
from pdl1lib.slides.tiles import TileBatch, read_tiles
from pdl1lib.slides.tissue import Tissue, find_tissue

__all__ = [
    "PackedTiles",
    "Slide",
    "Thumbnail",
    "TileBatch",
    "TileGrid",
    "TilePack",
    "Tissue",
    "derive_slide_id",
    "derive_slide_ids",
    "find_tissue",
    "is_feature_file",
    "lay_grid",
    "open_slide",
    "rasterize_values",
    "read_features",
    "read_tiles",
    "write_features",
    "write_pack",
    "write_tile_geojson",
]
