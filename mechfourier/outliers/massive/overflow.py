"""Whether any module's output would overflow fp16."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from mechfourier.core.options import options
from mechfourier.study import Study

FP16_MAX = torch.finfo(torch.float16).max


def largest_outputs(study: Study) -> pd.DataFrame:
    """The `largest` magnitude that each `module` returns, in the order in which they return."""
    largest: dict[str, float] = {}

    def note(name: str, _module: Any, _args: Any, output: Any) -> None:
        x = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
            size = x.abs().nan_to_num_(posinf=0).max()  # Masked attention scores are infinite in every precision.
            largest[name] = max(largest.get(name, 0.0), float(size))

    with ExitStack() as stack, options(batch_size=1):  # So there is no padding.
        for module, name in study.parts.module_names().items():
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        study.total(lambda _: 0, sites=[study.parts.last_residual], positions="all", label="Largest outputs")
    return pd.DataFrame({"module": largest.keys(), "largest": largest.values()})


def overflow_in_words(outputs: pd.DataFrame) -> str:
    top, over = outputs.loc[outputs["largest"].idxmax()], outputs[outputs["largest"] > FP16_MAX]
    if over.empty:
        return f"No module's output overflows fp16 on this data: the largest is {top.largest:,.0f}, in {top.module}."
    first = over.iloc[0]
    later = "" if first.module == top.module else f", and {top.module} then reaches {top.largest:,.0f}"
    return f"In fp16, which ends at {FP16_MAX:,.0f}, {first.module} would overflow at {first.largest:,.0f}{later}."
