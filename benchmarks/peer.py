"""LazySlide on one slide. This script runs in the peer's own environment, and prints one line of JSON."""

import json
import os
import sys
import time

STARTED = time.perf_counter()
for setting in ("GOMP_SPINCOUNT", "THP_MEM_ALLOC_ENABLE"):  # pdl1lib's, which the peer's users would not have
    os.environ.pop(setting, None)

import lazyslide  # noqa: E402
import numpy as np  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from torchvision.transforms import v2  # noqa: E402
from wsidata import open_wsi  # noqa: E402


def main(path: str, saved: str, runs: list[dict]) -> None:
    slide = open_wsi(path, store=None)
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, 256, mpp=0.5)
    every_tile = slide.shapes["tiles"]
    # Its own transform would shrink tiles to 224 px, and the two tools would no longer do the same work.
    normalise = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalise])
    results = []
    for options in runs:
        network = timm.create_model("hf-hub:timm/resnet34.tv_in1k", pretrained=True, num_classes=0).eval()
        if options.pop("channels_last", False):
            network.to(memory_format=torch.channels_last)
        if options.get("amp"):
            options["autocast_dtype"] = torch.bfloat16
        done: list[tuple[float, int]] = []

        def note(_: object, __: object, output: torch.Tensor, done: list = done) -> torch.Tensor:
            output = output.float().cpu()
            done.append((time.perf_counter(), len(output)))
            return output

        network.register_forward_hook(note)
        slide.shapes["tiles"] = every_tile.iloc[: options.pop("tiles")].copy()
        features = lazyslide.tl.feature_extraction(
            slide, network, transform=transform, pbar=False, return_features=True, **options
        )
        rate = sum(count for _, count in done[1:]) / (done[-1][0] - done[0][0])
        results.append({"rate": rate, "start_up_s": done[0][0] - STARTED})
    np.savez(saved, features=features, boxes=slide.shapes["tiles"].bounds.to_numpy())
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
