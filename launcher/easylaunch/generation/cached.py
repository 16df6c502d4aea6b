"""Runs the decoder over a KV cache.

One program is one layer, and the host calls it for each layer in turn while the device works. So a new shape compiles
in the time of one layer, whatever the depth, and no weight is sliced out of a stack.
"""

import collections
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from easylaunch.generation.runner import Feed, Weights, bucket
from easylaunch.parallel.activations import FEATURES
from easylaunch.parallel.layout import Layout
from easylaunch.training.compiling import Compiler, Program
from easylaunch_kernels.cached import Cache, places_for

Store = tuple[Array, Array]


class Cached:
    def __init__(self, compiler: Compiler, layout: Layout, slots: int, context: int) -> None:
        self._layout, self._slots, self._shape = layout, slots, self._model({}, layout).model.shape
        self.chunk = min(128 if compiler.mesh.devices.flat[0].platform == "cpu" else 1024, context)
        with jax.set_mesh(compiler.mesh):
            self._places = [places_for(context, window, self.chunk) for window in self._shape.windows]
        splits = self._shape.num_key_value_heads % compiler.mesh.shape[FEATURES] == 0
        self._by_head = NamedSharding(compiler.mesh, PartitionSpec(None, None, FEATURES if splits else None))
        program = partial(Program, compiler, out_shardings=layout.replicated)
        self._embed, self._head = program(self._first), program(self._last)
        self._copy = program(_copied, donate_argnums=1, out_shardings=self._by_head)
        results = layout.replicated, self._by_head
        self._layers = {
            window: program(partial(self._layer, window), donate_argnums=1, out_shardings=results)
            for window in set(self._shape.windows)
        }

    @staticmethod
    def _model(weights: Weights, layout: Layout) -> Any:
        """With only the weights that a program uses."""
        return layout.model(collections.defaultdict[str, Any](lambda: None, weights))

    def _first(self, batch: dict[str, Array], weights: Weights) -> dict[str, Array]:
        decoder = self._model(weights, self._layout).model
        return batch | {"x": decoder.placed(decoder.embed_tokens(batch["x"]), jnp.maximum(batch["positions"], 0))}

    def _layer(
        self, window: int | None, batch: dict[str, Array], store: Store, weights: Weights, number: Array | None
    ) -> tuple[Array, Store]:
        own = weights if number is None else {name: stack[number] for name, stack in weights.items()}
        decoder, cache = self._model(own, self._layout).model, Cache(*store, batch["slots"], batch["positions"])
        tokens = decoder.tokens(batch["positions"], None, window, batch["ends"][:, None])
        x, cache = decoder.layers(batch["x"], tokens, None, cache, window=window)
        return x, (cache.k, cache.v)

    def _last(self, batch: dict[str, Array], weights: Weights) -> Array:
        model, x = self._model(weights, self._layout), batch["x"]
        return jnp.asarray(model.logits(model.model.norm(x[jnp.arange(len(x)), batch["positions"].argmax(1)])))

    def hold(self, weights: Weights | None) -> None:
        self._stores: list[Store] = []
        self._ends = {name: one for name, one in (weights or {}).items() if not self._layout.is_stacked(name)}
        stacks = {name: one for name, one in (weights or {}).items() if name not in self._ends}
        self._weights: list[tuple[Weights, Any]] = []
        for number in range(len(self._places) if weights else 0):
            if all(isinstance(stack, list) for stack in stacks.values()):
                self._weights.append(({name: stack[number] for name, stack in stacks.items()}, None))
            else:  # A run's own weights, for a second copy of which there may be no room.
                self._weights.append((stacks, np.int32(number)))

    def _empty(self, places: int) -> Array:
        size = self._slots, places, self._shape.num_key_value_heads, self._shape.head_dim
        return jnp.zeros(size, self._shape.dtype, device=self._by_head)

    def held(self, fed: int, length: int) -> int:
        scaling = self._shape.rope_scaling  # Past its original length, longrope turns all the keys differently.
        turns = scaling and scaling.rope_type == "longrope" and fed == scaling.original_max_position_embeddings
        return 0 if turns and length == fed + 1 else fed

    def __call__(self, feeds: Sequence[Feed]) -> Array:
        rows, length = bucket(len(feeds), self._slots), feeds[0].end - feeds[0].start
        size = rows, 1 if length == 1 else bucket(length, self.chunk, least=16)
        batch: dict[str, Any] = {"x": np.zeros(size, np.int32), "positions": np.full(size, -1, np.int32)}
        batch |= {"slots": np.zeros(rows, np.int32), "ends": np.zeros(rows, np.int32)}
        for row, (slot, ids, start, end) in enumerate(feeds):
            batch["x"][row, :length], batch["positions"][row, :length] = ids[start:end], range(start, end)
            batch["slots"][row], batch["ends"][row] = slot, len(ids) - 1
        self._stores = self._stores or [(self._empty(places), self._empty(places)) for places in self._places]
        batch = self._embed(batch, self._ends)
        layers = {
            window: program.compile(batch, self._stores[first], *self._weights[first])
            for window, program in self._layers.items()
            for first in [self._shape.windows.index(window)]
        }
        for number, window in enumerate(self._shape.windows):
            batch["x"], self._stores[number] = layers[window](batch, self._stores[number], *self._weights[number])
        return self._head(batch, self._ends)

    def copy(self, source: int, target: int) -> None:
        self._stores = self._copy({"source": np.int32(source), "target": np.int32(target)}, self._stores)

    def planned_bytes(self) -> int:
        """On each device: the weights, the cache, and the most scratch memory of a program compiled so far."""
        held = {id(one): one for one in jax.tree.leaves([self._ends, self._weights, self._stores])}.values()
        programs = (one for program in (self._head, *self._layers.values()) for one in program.compiled.values())
        scratch = max(one.memory_analysis().temp_size_in_bytes for one in programs)
        return int(scratch + sum(one.addressable_shards[0].data.nbytes for one in held if isinstance(one, Array)))


def _copied(slots: dict[str, Array], stores: list[Store]) -> list[Any]:
    return [tuple(part.at[slots["target"]].set(part[slots["source"]]) for part in store) for store in stores]
