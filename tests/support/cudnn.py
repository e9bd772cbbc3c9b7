"""A strict stand-in for cuDNN's frontend. It raises on every call that the real one refuses or would get wrong."""

from types import SimpleNamespace

import torch

from tests.support.exact import exact_attention, token_mask


def block_sparse_attention_forward(
    q_tensor, k_tensor, v_tensor, q2k_block_index, block_sparse_num=None, block_sizes=None, q2k_block_nums=None, *,
    sparse_block_size=None, allow_empty_block_nums=False, softmax_scale=None,
):  # fmt: skip
    (batch, heads, queries, dim), keys = q_tensor.shape, k_tensor.shape[2]
    rows, columns = -(-queries // 128), -(-keys // 128)
    assert sparse_block_size == 128  # Hopper's default is 64
    assert q_tensor.dtype == k_tensor.dtype == v_tensor.dtype in (torch.float16, torch.bfloat16)
    assert dim in (64, 96, 128)
    assert all(x.stride(3) == 1 for x in (q_tensor, k_tensor, v_tensor))
    assert q2k_block_index.dtype == q2k_block_nums.dtype == block_sizes.dtype == torch.int32
    assert q2k_block_index.shape[:3] == q2k_block_nums.shape == (batch, heads, rows)
    assert block_sizes.tolist() == [len(block) for block in torch.arange(keys).split(128)]
    assert 0 <= q2k_block_index.min() <= q2k_block_index.max() < columns
    assert allow_empty_block_nums or q2k_block_nums.min() > 0
    kept = torch.zeros(batch * heads * rows, columns, dtype=torch.bool)
    for row, indices, count in zip(kept, q2k_block_index.flatten(0, 2), q2k_block_nums.flatten(), strict=True):
        row[indices[:count].long()] = True
        assert row.sum() == count
    mask = token_mask(kept.view(batch, heads, rows, columns), (128, 128), queries, keys)
    out, lse = exact_attention(q_tensor, k_tensor, v_tensor, mask, softmax_scale)
    return {"o_tensor": out.to(q_tensor.dtype), "lse_tensor": lse.float()}


def frontend(forward=block_sparse_attention_forward, version="1.35.1"):
    return SimpleNamespace(__version__=version, BSA=SimpleNamespace(block_sparse_attention_forward=forward))
