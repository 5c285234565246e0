"""What a model computes on a trial input, to which everything that is made from it is held."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mechfourier.core.errors import InputError
from mechfourier.models import hub
from mechfourier.models.backends.torch_internals import in_eval_mode
from mechfourier.models.copying import encoder_part
from mechfourier.models.interrupts import orderly_interrupts
from mechfourier.models.precision import agree

_TOKENS = 12
_AUDIO_SAMPLES = 4000


@dataclass(frozen=True)
class Reference:
    """A model's output on one trial input.

    Attributes:
        input: Tokens, an image or a sound, the same for every model of one shape.
        output: What `main_output` takes from the model's result.
        dtype: The precision in which the model computed it.
    """

    input: Tensor
    output: Tensor
    dtype: torch.dtype

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Reference":
        """Run a Hugging Face or PEFT model in eval mode, uncompiled, and leave it in the mode that it had."""
        model = encoder_part(model)
        try:
            input, uncompiled = _trial_input(model), torch.compiler.set_stance
            with orderly_interrupts(), in_eval_mode(model.modules()), torch.no_grad(), uncompiled("force_eager"):
                result = model(**{model.main_input_name: _placed(input, model)}, return_dict=True)
            return cls(input, main_output(result).cpu(), model.dtype)
        except Exception as error:  # Each architecture has its own way to reject an input.
            raise InputError(
                f"{type(model).__name__} does not run on {model.main_input_name} alone, as every analysis needs: "
                f"{hub.in_brief(error)}"
            ) from error

    def input_for(self, model: nn.Module) -> Tensor:
        """The trial input, on the device and in the precision of `model`."""
        return _placed(self.input, model)

    def matches(self, output: Tensor, *, rounding: torch.dtype | None = None) -> bool:
        """Whether `output` is the same, and has any NaN or infinity in the same places.

        Args:
            output: The output of another model on the trial input.
            rounding: The precision that sets the tolerance, if it is not that of the reference.
        """
        output, dtype = output.cpu(), rounding or self.dtype
        if not torch.equal(output.isfinite(), self.output.isfinite()):
            return False
        ours, theirs = output.nan_to_num(0, 0, 0), self.output.nan_to_num(0, 0, 0)
        if not agree(ours, theirs, dtype):
            return False
        # Logits often share a large constant, beside which a real difference looks small. In half precision the
        # constant's own rounding is as large as such a difference, and so is it among a classifier's few logits.
        if dtype.itemsize < 4 or theirs.ndim < 3:
            return True
        return agree(ours, theirs, dtype, up_to_constant=True)


def main_output(result: Mapping[str, Tensor]) -> Tensor:
    """The logits in a Hugging Face model's result, or the last hidden state where it has no head.

    A question-answering head's logits are stacked as [batch, position, (start, end)].
    """
    if "start_logits" in result:
        return torch.stack([result["start_logits"], result["end_logits"]], dim=-1)
    for name in ("logits", "last_hidden_state"):
        if name in result:
            return result[name]
    return next(value for name, value in result.items() if name != "loss")


def _trial_input(model: PreTrainedModel) -> Tensor:
    config, generator = model.config.get_text_config(), torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        tokens = torch.randint(config.vocab_size // 4, config.vocab_size, (1, _TOKENS), generator=generator)
        tokens[0, 1] = config.vocab_size - 1  # Tokens that were added come last.
        return tokens[:, : getattr(config, "max_position_embeddings", None)]
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        height, width = (size, size) if isinstance(size, int) else size
        return torch.randn(1, config.num_channels, height, width, generator=generator)
    if model.main_input_name == "input_features":  # Whisper's encoder takes one length of spectrogram only.
        return torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions, generator=generator)
    return torch.randn(1, _AUDIO_SAMPLES, generator=generator)


def _placed(input: Tensor, model: nn.Module) -> Tensor:
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    device = next((weight.device for weight in weights if not weight.is_meta), torch.device("cpu"))
    return input.to(device, weights[0].dtype) if input.is_floating_point() else input.to(device)
