"""python -m benchmarks: run it on an idle machine."""

import argparse
import json
import time
import warnings
from importlib import import_module

import pandas as pd
import torch
import transformers

import mechfourier as mf
from benchmarks import release, speed, timing

RACES = {
    "lens": speed.lens,
    "filters": speed.filters,
    "find-outliers": speed.find_outliers,
    "texts": speed.texts,
    "head-patches": speed.head_patches,
    "generation": speed.generation,
    "lens-by-others": speed.lens_by_others,
    "few-shot": speed.few_shot,
    "by-layer": speed.by_layer,
    "ablation": speed.ablation,
}
# These are imported as they run, since some use names that the release lacks.
TABLES = {
    "scale": "scale.rows",
    "demo": "release.demo",
    "reports": "release.reports",
    "first-call": "first_call.rows",
    "load": "loading.rows",
    "quantization": "quantization.rows",
    "start-up": "scale.start_up",
    "trace": "tracing.rows",
    "estimators": "estimators.rows",
}
QUICK = [*list(RACES)[:6], "scale"]


def show(row):
    print(pd.DataFrame([row]).to_string(index=False, float_format="{:.3g}".format), end="\n\n", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=[*RACES, *TABLES])
parser.add_argument("--share", type=float, help="use this share of the inputs")
parser.add_argument("--quick", action="store_true", help="the parts that have goals, on a quarter of the inputs")
parser.add_argument("--no-release", action="store_true", help="do not time the last release on the same work")
parser.add_argument("--cpu-time", action="store_true", help="time the races by CPU time: one thread, on a busy machine")
parser.add_argument("--ours-alone", action="store_true", help=argparse.SUPPRESS)
arguments = parser.parse_args()
parts = arguments.only or (QUICK if arguments.quick else [*RACES, *TABLES])
share = arguments.share or (0.25 if arguments.quick else 1.0)
if arguments.cpu_time:
    timing.clock = time.process_time
warnings.simplefilter("ignore")
transformers.utils.logging.set_verbosity_error()
transformers.utils.logging.disable_progress_bar()

with torch.no_grad(), mf.options(progress=False):
    raced = [name for name in parts if name in RACES]
    races = (race for name in raced for race in RACES[name](share))
    if arguments.ours_alone:
        print(json.dumps({race.work: timing.alone(race) for race in races}))
        raise SystemExit
    show(timing.machine())
    released = {}
    if raced and not arguments.no_release:
        released = release.seconds_of(["--only", *raced, "--share", str(share), *["--cpu-time"] * arguments.cpu_time])
    for race in races:  # Printed as they come, since each takes a while.
        for row in timing.rows(race, released.get(race.work)):
            show(row)
    for module, function in (TABLES[name].split(".") for name in parts if name in TABLES):
        for row in getattr(import_module(f"benchmarks.{module}"), function)(share):
            show(row)
