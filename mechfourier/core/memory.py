"""Telling a lack of memory from other failures."""

OUT_OF_MEMORY = (
    "There was not enough memory. Use fewer or shorter inputs, load the model in half precision (--dtype bfloat16), "
    "or spread it over devices (--device-map auto)."
)


def is_out_of_memory(error: BaseException) -> bool:
    import torch
    from accelerate.utils.memory import should_reduce_batch_size

    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)
