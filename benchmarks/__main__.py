"""python -m benchmarks: run it on an idle machine."""

import argparse
import warnings

import pandas as pd
import torch

import mechfourier as mf
from benchmarks import draws, first_call, loading, quantization, scale, speed

PARTS = {
    "lens": speed.lens,
    "few-shot": speed.few_shot,
    "filters": speed.filters,
    "draws": draws.rows,
    "first-call": first_call.rows,
    "load": loading.rows,
    "by-layer": speed.by_layer,
    "find-outliers": speed.find_outliers,
    "quantization": quantization.rows,
    "scale": scale.rows,
    "start-up": lambda share: scale.start_up(),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument("--share", type=float, default=1.0, help="use this share of the inputs, for a quick look")
arguments = parser.parse_args()
warnings.simplefilter("ignore")
with torch.no_grad(), mf.options(progress=False):
    for name in arguments.only:
        for row in PARTS[name](arguments.share):  # Printed as they come, since a part takes minutes.
            print(pd.DataFrame([row]).to_string(index=False, float_format="{:.3g}".format), end="\n\n", flush=True)
