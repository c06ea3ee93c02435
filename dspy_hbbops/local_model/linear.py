"""Replacements for `nn.Linear` that keep their weight in oneDNN's layout, for a CPU."""

from collections.abc import Callable

import torch

# The row count for which oneDNN chooses the weight layout. Other row counts work too.
LAYOUT_ROW_COUNT = 256
MAX_QUANTIZED_INPUT = 127
INPUT_ZERO_POINT = 128
# Without VNNI, x86 sums pairs of uint8 x int8 products in 16 bits, which 8-bit weights would saturate.
MAX_QUANTIZED_WEIGHT = 64


class PrepackedLinear(torch.nn.Module):
    """Skips the weight reordering that `nn.Linear` repeats on every call, which is half the cost of a small batch."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), LAYOUT_ROW_COUNT)
        self._bias = linear.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")


class Int8Linear(torch.nn.Module):
    """Multiplies in 8-bit integers, with one scale for each output feature and one for each token.

    A scale for the whole batch, as in torch's dynamic quantization, would let one token's outliers erase the others.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach().float()
        scales = _compute_row_scales(weight, MAX_QUANTIZED_WEIGHT)
        self._weight = torch.ops.onednn.qlinear_prepack((weight / scales).round_().to(torch.int8), None)
        self._weight_scales = scales.flatten()
        self._weight_zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._bias = linear.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        scales = _compute_row_scales(inputs, MAX_QUANTIZED_INPUT)
        # The conversion truncates, so adding one half rounds to the nearest integer.
        quantized = (inputs / scales).add_(INPUT_ZERO_POINT + 0.5).to(torch.uint8)
        outputs = torch.ops.onednn.qlinear_pointwise(
            qx=quantized,
            x_scale=1.0,
            x_zero_point=INPUT_ZERO_POINT,
            qw=self._weight,
            w_scale=self._weight_scales,
            w_zero_point=self._weight_zero_points,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        ).mul_(scales)
        return outputs if self._bias is None else outputs + self._bias


def replace_linear_layers(model: torch.nn.Module, create_layer: Callable[[torch.nn.Linear], torch.nn.Module]) -> None:
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    for name in names:
        model.set_submodule(name, create_layer(model.get_submodule(name)))  # type: ignore[arg-type]


def _compute_row_scales(values: torch.Tensor, max_quantized: int) -> torch.Tensor:
    return values.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(values.dtype).eps) / max_quantized
