"""Tensors of the same shape that lie differently in memory."""

import torch


def misaligned(tensor):
    memory = tensor.new_empty(tensor.numel() + 1)
    return memory.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def with_gaps(tensor):
    return torch.stack((tensor, tensor), dim=-1)[..., 1]


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def channels_innermost(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor


def sliced(tensor):
    """Some channels of a larger tensor with the same layout."""
    if tensor.dim() < 2:
        return tensor
    return torch.cat((tensor, tensor), dim=1)[:, tensor.shape[1] :]


def expanded(tensor):
    """Repeats the first sample, so the values change."""
    return tensor[:1].expand_as(tensor) if tensor.dim() else tensor


VIEWS = {
    "plain": lambda tensor: tensor,
    "contiguous": torch.Tensor.contiguous,
    **{
        view.__name__: view
        for view in (misaligned, with_gaps, transposed, channels_innermost, sliced, expanded)
    },
}
