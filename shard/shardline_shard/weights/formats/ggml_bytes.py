"""Takes apart the blocks of GGUF's quantized types. Arguments are uint8 `[outputs, blocks, bytes]`."""

import torch
from torch import Tensor


def fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpack uint8 to `[outputs, n]`: the lowest `bits` of `run` bytes, their next lowest, and so on, run after run."""
    word, mask = torch.uint8, 2**bits - 1
    if run % 8 == 0:  # Eight bytes at a time is faster.
        word, mask = torch.int64, mask * 0x0101010101010101
    words = aligned(packed).view(word).view(len(packed), -1, run // word.itemsize)
    return torch.stack([words >> shift & mask for shift in range(0, 8, bits)], dim=2).view(torch.uint8).flatten(1)


def single_bits(packed: Tensor) -> Tensor:
    """`fields(packed, 1, 1)`, but faster."""
    # Copy a byte eight times, keep one bit of each copy, and carry that to the top of its byte.
    copies = packed.flatten(1).long() * 0x0101010101010101 & 0x8040201008040201 - 2**64
    return ((copies + 0x7F7F7F7F7F7F7F7F) >> 7 & 0x0101010101010101).contiguous().view(torch.uint8)


def aligned(part: Tensor) -> Tensor:
    """An aligned copy, as `[outputs, bytes]`."""
    return part.clone(memory_format=torch.contiguous_format).flatten(1)


def halves(part: Tensor) -> Tensor:
    return aligned(part).view(torch.float16)


def bit_fields(part: Tensor, word: torch.dtype, starts: list[int], bits: int) -> Tensor:
    """Return int32 `[outputs, n]`: of each `word`, the fields of `bits` that begin at `starts`."""
    words = aligned(part).view(word).int()
    shifted = words[..., None] >> torch.tensor(starts, dtype=torch.int32)
    return torch.flatten(shifted & (2**bits - 1), 1)
