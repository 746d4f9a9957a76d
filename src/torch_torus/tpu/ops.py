"""Ops that PyTorch has no name for, and ops from StableHLO text."""

import torch
from torch import Tensor

from torch_torus._kernels.built_in import torus
from torch_torus._kernels.text import register_lowering, stablehlo_op, type_of

__all__ = [
    "paged_attention",
    "ragged_dot",
    "ragged_dot_weight_grad",
    "register_lowering",
    "splash_sdpa",
    "stablehlo_op",
    "top_k_top_p",
    "type_of",
]


def _autocast(*tensors: Tensor) -> list[Tensor]:
    if not torch.is_autocast_enabled("tpu"):
        return list(tensors)
    dtype = torch.get_autocast_dtype("tpu")
    kept = (torch.float64, torch.int8)
    return [each if each.dtype in kept else each.to(dtype) for each in tensors]


def _ends(group_sizes: Tensor, like: Tensor) -> Tensor:
    if group_sizes.ndim != 1 or group_sizes.is_floating_point():
        raise ValueError("group_sizes must be a vector of integers.")
    # Clamped, so that a sum past int32 is refused and never wraps into range.
    return group_sizes.to(like.device).cumsum(0).clamp(-1, 2**31 - 1).int()


def ragged_dot(lhs: Tensor, rhs: Tensor, group_sizes: Tensor) -> Tensor:
    """Multiplies each group of the rows of `lhs`, [m, k], by its own matrix of `rhs`, [g, k, n].

    The sizes are data: changing them compiles nothing. Rows past the last group give zeros.
    `rhs` may be int8.
    """
    result: Tensor = torus.ragged_dot(*_autocast(lhs, rhs), _ends(group_sizes, lhs))
    return result


def ragged_dot_weight_grad(lhs: Tensor, grad_output: Tensor, group_sizes: Tensor) -> Tensor:
    """The gradient of `ragged_dot` for its `rhs`."""
    ends = _ends(group_sizes, lhs)
    result: Tensor = torus.ragged_dot_weight_grad(*_autocast(lhs, grad_output), ends)
    return result


def _window(size: int | tuple[int | None, int | None] | None, longest: int) -> list[int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or any(side is not None and side < 0 for side in sides):
        raise ValueError(f"local_window_size must be a size or a pair of sizes, but is {size}.")
    return [-1 if side is None or side >= longest else side for side in sides]


def splash_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    enable_gqa: bool = False,
    block_q: int | None = None,
    block_kv: int | None = None,
) -> Tensor:
    """Attention over [batch, heads, length, size], in memory linear in the length.

    It is causal unless told otherwise. A query sees `local_window_size` keys on each side of its
    own position, or as many (before, after). `segment_ids` is [batch, length], or a pair for the
    queries and the keys. The block sizes are accepted and unused.
    """
    if q.ndim != 4 or k.ndim != 4 or (q.shape[1] != k.shape[1] and not enable_gqa):
        raise ValueError(
            "Expected [batch, heads, length, size], with equal heads unless enable_gqa is set, "
            f"but the query is {list(q.shape)} and the key is {list(k.shape)}."
        )
    before, after = _window(local_window_size, max(q.shape[2], k.shape[2]))
    tensors = _autocast(q, k, v)
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple | list) else (segment_ids, segment_ids)
        for ids, of in zip(pair, (q, k), strict=True):
            if ids.shape not in ((of.shape[0], of.shape[2]), (of.shape[2],)):
                raise ValueError(f"segment_ids of {list(ids.shape)} do not suit {list(of.shape)}.")
            tensors.append(
                ids.to(torch.promote_types(pair[0].dtype, pair[1].dtype)).expand(
                    of.shape[0], of.shape[2]
                )
            )
    factor = q.shape[3] ** -0.5 if scale is None else scale
    output: Tensor = torus.windowed_attention(tensors, before, 0 if is_causal else after, factor)[0]
    return output


def paged_attention(
    query: Tensor,
    pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    starts: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Causal attention of the last tokens of many sequences, to keys and values in pages.

    `query` is [tokens, heads, size], and sequence `i` has its rows `starts[i]` to `starts[i + 1]`.
    `pages` is [pages, page size, 2 * key heads, size], with each key head followed by its value
    head; the last two axes may be merged. The sequence has `lengths[i]` tokens, in the pages
    `page_table[i]`. Those three are int32. A query sees `window` keys, its own among them.
    Rows of no sequence give zeros. There is no gradient.
    """
    if (window is not None and window < 1) or (soft_cap is not None and not soft_cap > 0):
        raise ValueError(f"window and soft_cap must be positive, but are {window} and {soft_cap}.")
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    reach = min(window or 0, 2**31 - 1)
    output: Tensor = torus.paged_attention(
        query.detach(), pages.detach(), page_table, lengths, starts, reach, factor, soft_cap or 0
    )
    return output


def top_k_top_p(logits: Tensor, k: Tensor, p: Tensor) -> Tensor:
    """Float32 `logits` of [rows, tokens], with minus infinity for the tokens that are cut off.

    Each row keeps its `k` highest, unless that is 0, and of those as few as have the probability
    `p`. Equal logits stay or go together. There is no gradient.
    """
    result: Tensor = torus.top_k_top_p(logits.detach(), k, p)
    return result
