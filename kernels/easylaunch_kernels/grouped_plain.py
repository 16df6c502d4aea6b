"""The grouped matmul in plain JAX: loops over tiles of rows. It runs anywhere, and is tuned for a CPU.

A CPU repacks the matrix for each product, and runs a small product on one thread. So tiles are large, and most groups
are a single tile. To waste few rows all the same, tiles come in several heights, with one loop for each height.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array, lax

from easylaunch_kernels.group_tiles import tile_size, tiles_of, window

if TYPE_CHECKING:
    from easylaunch_kernels.grouped import Call

AddTile = Callable[[Array, Array, Array, Array], Array]
"""`add_tile(result, group, first, is_own)`. The tile's rows start at `first`, and `is_own` marks the group's."""


def _heights(rows: int, groups: int, matrix_size: int) -> list[int]:
    """Multiples of about a quarter of the mean group.

    Each height takes time to compile. With few rows or a small matrix there is little work to save, so they get one.
    """
    half = tile_size(rows, groups, 1, 256)
    if half < 32 or matrix_size < 64 * 64:
        return [half]
    return [height for height in range(half // 2, 3 * half + 1, half // 2) if height <= rows]


def _over_tiles(add_tile: AddTile, result: Array, sizes: Array, rows: int, matrix_size: int) -> Array:
    heights = _heights(rows, len(sizes), matrix_size)
    tiles = tiles_of(sizes, rows, heights[-1])
    # A tile takes the lowest height that holds it. Tiles that are not used sort last.
    used = jnp.arange(len(tiles.starts)) < tiles.used
    classes = jnp.where(used, (tiles.ends - tiles.starts - 1) // heights[0], len(heights))
    order = jnp.argsort(classes) if len(heights) > 1 else jnp.arange(len(classes))

    def one_tile(height: int, place: Array, result: Array) -> Array:
        tile = order[place]
        return add_tile(result, tiles.groups[tile], *window(tiles.starts[tile], tiles.ends[tile], rows, height))

    for index, height in enumerate(heights):
        result = lax.fori_loop(jnp.sum(classes < index), jnp.sum(classes <= index), partial(one_tile, height), result)
    return result


def _dot(left: Array, right: Array, axes: tuple[int, int], call: "Call") -> Array:
    left, right = left.astype(call.dtype), right.astype(call.dtype)
    numbers = (axes[:1], axes[1:]), ((), ())
    return lax.dot_general(left, right, numbers, call.precision, preferred_element_type=jnp.float32)


def product(x: Array, weights: Array, sizes: Array, call: "Call", is_backward: bool) -> Array:
    def add_tile(out: Array, group: Array, first: Array, is_own: Array) -> Array:
        rows, earlier = (lax.dynamic_slice_in_dim(one, first, len(is_own)) for one in (x, out))
        block = _dot(rows, weights[group], (1, 0 if is_backward else 1), call)
        return lax.dynamic_update_slice_in_dim(out, jnp.where(is_own, block.astype(call.dtype), earlier), first, 0)

    zeros = jnp.zeros((len(x), weights.shape[2 if is_backward else 1]), call.dtype)
    return _over_tiles(add_tile, zeros, sizes, len(x), weights.shape[1] * weights.shape[2])


def weight_gradient(x: Array, d_out: Array, sizes: Array, call: "Call") -> Array:
    def add_tile(total: Array, group: Array, first: Array, is_own: Array) -> Array:
        left, right = (jnp.where(is_own, lax.dynamic_slice_in_dim(one, first, len(is_own)), 0) for one in (d_out, x))
        return lax.dynamic_update_index_in_dim(total, total[group] + _dot(left, right, (0, 0), call), group, 0)

    zeros = jnp.zeros((len(sizes), d_out.shape[1], x.shape[1]), jnp.float32)
    return _over_tiles(add_tile, zeros, sizes, len(x), d_out.shape[1] * x.shape[1]).astype(call.dtype)
