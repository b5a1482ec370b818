"""Quantizes a linear layer by the definitions of AWQ, GPTQ and the fp8 method."""

from dataclasses import dataclass
from typing import Protocol

import torch

# The suffixes of a module's tensors, and the fp32 weights that they represent.
QuantizedTensors = tuple[dict[str, torch.Tensor], torch.Tensor]

AWQ_OUTPUT_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
MAX_FP8 = torch.finfo(torch.float8_e4m3fn).max


class ModuleFormat(Protocol):
    def quantize_weights(self, weights: torch.Tensor) -> QuantizedTensors: ...


def pack_rows(codes: torch.Tensor, num_bits: int) -> torch.Tensor:
    """Packs each row into int32 words, with the first code in the low bits."""
    shifts = torch.arange(0, 32, num_bits)
    words = (codes.long().reshape(len(codes), -1, len(shifts)) << shifts).sum(-1)
    return words.to(torch.int32)


@dataclass(frozen=True)
class IntegerFormat:
    """weight[output, input] = scale[group, output] * (code - zero_point[group, output])."""

    packing: str  # "awq", "gptq" or "gptq_v2"
    num_bits: int = 4
    group_size: int = 32
    is_symmetric: bool = False
    has_act_order: bool = False

    def quantize_weights(self, weights: torch.Tensor) -> QuantizedTensors:
        num_inputs = weights.shape[1]
        group_size = num_inputs if self.group_size == -1 else self.group_size
        groups = torch.arange(num_inputs) // group_size
        if self.has_act_order:
            # Modules with the same inputs have the same order, as after calibration.
            generator = torch.Generator().manual_seed(num_inputs)
            groups = groups[torch.randperm(num_inputs, generator=generator)]
        grouped_weights = [weights[:, groups == group] for group in groups.unique()]
        low = torch.stack([values.amin(1) for values in grouped_weights]).clamp(max=0)
        high = torch.stack([values.amax(1) for values in grouped_weights]).clamp(min=0)
        max_code = 2**self.num_bits - 1
        if self.is_symmetric:
            scales = (2 * torch.maximum(high, -low) / max_code).half()
            zero_points = torch.full_like(low, 2 ** (self.num_bits - 1))
        else:
            scales = ((high - low) / max_code).half()
            zero_points = (-low / scales).round()
            zero_points[0, :2] = torch.tensor([0, max_code])
        codes = ((weights.T / scales[groups]).round() + zero_points[groups]).clamp(0, max_code)
        dequantized_weights = ((codes - zero_points[groups]) * scales[groups]).T

        if self.packing == "awq":
            order = torch.arange(len(weights)).reshape(-1, 8)[:, AWQ_OUTPUT_ORDER].flatten()
            tensors = {
                "qweight": pack_rows(codes[:, order], 4),
                "qzeros": pack_rows(zero_points[:, order], 4),
            }
        else:
            if self.packing == "gptq":
                zero_points = (zero_points - 1) % (max_code + 1)
            tensors = {
                "qweight": pack_rows(codes.T, self.num_bits).T,
                "qzeros": pack_rows(zero_points, self.num_bits),
                "g_idx": groups.int(),
            }
        return {**tensors, "scales": scales}, dequantized_weights


@dataclass(frozen=True)
class Fp8Format:
    """weight = scale * code, with a scale for the tensor or for each square block."""

    block_size: int | None = None

    def quantize_weights(self, weights: torch.Tensor) -> QuantizedTensors:
        if (size := self.block_size) is None:
            weight_scales = weights.abs().max() / MAX_FP8
            tensors = {"weight_scale": weight_scales, "input_scale": torch.tensor(4 / MAX_FP8)}
        else:
            scales = torch.max_pool2d(weights.abs()[None], size, ceil_mode=True)[0] / MAX_FP8
            # Random weights have similar maxima, which would hide a wrong block index.
            scales *= 1 + torch.arange(scales.numel()).reshape(scales.shape)
            rows, columns = (torch.arange(length) // size for length in weights.shape)
            weight_scales = scales[rows][:, columns]
            tensors = {"weight_scale_inv": scales}
        codes = (weights / weight_scales).to(torch.float8_e4m3fn)
        return {**tensors, "weight": codes}, codes.float() * weight_scales
