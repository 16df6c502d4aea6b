"""Runs a built-in model for generation, with a KV cache or a recurrent state.

Each compiled program runs one layer, and the host dispatches the layers in turn while the device works. So a new shape
compiles in the time of one layer, whatever the depth, and weights already split by layer need no slicing.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from easylaunch.build.compiling import Compiler, Program
from easylaunch.generation.runner import LOGITS_BLOCK, SlotInput, Weights, bucket, padded_rows
from easylaunch.hub.names import STACK
from easylaunch.models.language import CacheSpec, DecodeBatch, LayerCache
from easylaunch.models.layout import Layout, shardings
from easylaunch.models.vision import VisionLM
from easylaunch.parallel.activations import devices_on, usable


def _partial_model(layout: Layout, weights: Weights) -> Any:
    """Builds the module with only the given weights, which are all that a program uses. The others are None."""
    return layout.model(collections.defaultdict[str, Any](lambda: None, weights))


class Cached:
    def __init__(
        self, compiler: Compiler, layout: Layout, slots: int, context: int, replica_axes: tuple[str, ...] = ()
    ) -> None:
        """Along `replica_axes` the mesh is split into replicas, each with `slots` slots and with all the weights."""
        model = _partial_model(layout, {})
        self._replicas = devices_on(replica_axes, compiler.mesh)
        by_replica = PartitionSpec(replica_axes or None)
        body = model.model
        self._layout = layout
        self._slots = slots
        self._model_config = body.config
        self._layer_types = body.layer_types
        self._cache_owners = body.cache_owners
        self.chunk = min(128 if compiler.mesh.devices.flat[0].platform == "cpu" else 1024, context)
        self._warm_lengths: set[int] = set()
        """The prefill lengths that were compiled ahead. If there are any, no other is used."""

        def with_slots(spec: CacheSpec) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(compiler.mesh, PartitionSpec(*by_replica, *map(usable, spec.axes, spec.shape)))
            return jax.ShapeDtypeStruct((self._replicas * slots, *spec.shape), spec.dtype, sharding=sharding)

        with jax.set_mesh(compiler.mesh):
            self._cache_shapes = {
                layer_type: tuple(map(with_slots, body.cache_specs(layer_type, context, self.chunk)))
                for layer_type in self._layer_types
            }
        cache_shardings = {layer_type: shardings(shapes) for layer_type, shapes in self._cache_shapes.items()}
        rows, whole = NamedSharding(compiler.mesh, by_replica), PartitionSpec()

        def program(function: Any, *in_specs: PartitionSpec, **options: Any) -> Program:
            if replica_axes:
                manual = {axis for axis, size in compiler.mesh.shape.items() if size == 1 or axis in replica_axes}
                specs: dict[str, Any] = {"in_specs": in_specs, "out_specs": by_replica}
                function = jax.shard_map(function, **specs, axis_names=manual, check_vma=False)
            return Program(compiler, function, **{"out_shardings": rows, **options})

        self._embed = program(self._run_embedding, by_replica, whole)
        specs = by_replica, by_replica, whole, whole
        self._layers = {
            one: program(partial(self._run_layer, one), *specs, donate_argnums=1, out_shardings=(rows, sharding))
            for one, sharding in cache_shardings.items()
        }
        self._last_token = program(_last_token, by_replica)
        self._head = program(self._run_head, by_replica, whole)
        all_shardings = {owner: cache_shardings[self._layer_types[owner]] for owner in self._cache_owners}
        self._copy = program(_copy_slots, by_replica, by_replica, donate_argnums=1, out_shardings=all_shardings)
        self._images = _ImageFeatures(compiler, layout, self._model_config) if isinstance(model, VisionLM) else None

    def _run_embedding(self, batch: dict[str, Array], weights: Weights) -> tuple[dict[str, Array], list[Array] | None]:
        """Returns the batch with the first layer's input as "x", and any per-layer inputs."""
        body = _partial_model(self._layout, weights).model
        batch = dict(batch)
        x = body.embed_tokens(batch["x"])
        if "image_features" in batch:
            x = jnp.where(batch.pop("is_image")[..., None], batch.pop("image_features"), x)
        first_input = body.first_layer_input(x, jnp.maximum(batch["positions"], 0))
        return batch | {"x": first_input}, body.per_layer_inputs(batch["x"], x)

    def _run_layer(
        self, layer_type: Any, batch: dict[str, Array], cache: LayerCache, weights: Weights, index: Array | None
    ) -> tuple[Array, LayerCache]:
        """Runs one layer. `index` selects it from stacked `weights`, and is None if they are already one layer's."""
        if index is not None:
            weights = {name: stack[index] for name, stack in weights.items()}
        body = _partial_model(self._layout, weights).model
        decode_batch = DecodeBatch(batch["slots"], batch["positions"], batch["ends"], batch.get("per_layer_input"))
        return body.decode_step(layer_type, batch["x"], cache, decode_batch)

    def _run_head(self, batch: dict[str, Array], weights: Weights) -> Array:
        model = _partial_model(self._layout, weights)
        hidden = model.model.norm(batch["x"][:, 0])
        return jnp.asarray(model.logits(hidden.astype(self._model_config.dtype)))

    def set_weights(self, weights: Weights | None) -> None:
        weights = weights or {}
        self._caches: dict[int, LayerCache] = {}
        """By the layer that writes it."""
        stacks = {name: one for name, one in weights.items() if name.startswith(STACK)}
        self._other_weights = {name: one for name, one in weights.items() if name not in stacks}
        self._layer_weights: list[tuple[Weights, Any]] = []
        """For each layer, the `weights` and `index` arguments of `_run_layer`."""
        if weights:
            is_split = all(isinstance(stack, list) for stack in stacks.values())
            layers = {name: self._layout.layers(name) for name in stacks}
            for layer in range(len(self._layer_types)):
                own = {name: stack for name, stack in stacks.items() if layer in layers[name]}
                index = layers[next(iter(own))].index(layer)
                if is_split:
                    self._layer_weights.append(({name: stack[index] for name, stack in own.items()}, None))
                else:  # A training run's stacked weights. There may be no memory for a per-layer copy.
                    self._layer_weights.append((own, np.int32(index)))
        if self._images:
            self._images.set_weights(self._other_weights)

    def _empty_cache(self, layer_type: Any) -> LayerCache:
        return tuple(jnp.zeros(one.shape, one.dtype, device=one.sharding) for one in self._cache_shapes[layer_type])

    def valid_prefix(self, num_cached: int, length: int) -> int:
        # Past its original length, longrope rotates every key differently, so the cache is refilled.
        scaling = getattr(self._model_config, "rope_scaling", None)
        if not scaling or scaling.rope_type != "longrope":
            return num_cached
        has_just_passed = num_cached == scaling.original_max_position_embeddings and length == num_cached + 1
        return 0 if has_just_passed else num_cached

    def _padded_length(self, length: int) -> int:
        if length == 1:
            return 1
        if self._warm_lengths:
            return min(padded for padded in self._warm_lengths if padded >= length)
        return bucket(length, self.chunk, least=32)

    def _padded_batch(self, slot_inputs: Sequence[SlotInput]) -> dict[str, Any]:
        length = max(one.end - one.start for one in slot_inputs)
        rows, places = padded_rows([one.slot for one in slot_inputs], self._slots, self._replicas)
        columns = self._padded_length(length)
        batch: dict[str, Any] = {
            "x": np.zeros((rows, columns), np.int32),
            "positions": np.full((rows, columns), -1, np.int32),
            "slots": np.full(rows, self._slots, np.int32),
            "ends": np.zeros(rows, np.int32),
        }
        batch["slots"][places] = [one.slot % self._slots for one in slot_inputs]
        batch["ends"][places] = [len(one.ids) - 1 for one in slot_inputs]
        if length == 1:  # A decoding step may have thousands of rows.
            batch["x"][places, 0] = [one.ids[one.start] for one in slot_inputs]
            batch["positions"][places, 0] = [one.start for one in slot_inputs]
            return batch
        for row, (_, ids, start, end, _) in zip(places, slot_inputs, strict=True):
            batch["x"][row, : end - start] = ids[start:end]
            batch["positions"][row, : end - start] = range(start, end)
        return batch

    def __call__(self, slot_inputs: Sequence[SlotInput]) -> Array:
        batch = self._run_body(slot_inputs)
        x = batch["x"] if batch["x"].shape[1] == 1 else self._last_token(batch)
        return self._head({"x": x}, self._other_weights)

    def all_logits(self, slot_input: SlotInput) -> Iterator[Array]:
        x = np.asarray(self._run_body([slot_input])["x"])[0, : slot_input.end - slot_input.start]
        for block in np.pad(x, [(0, -len(x) % LOGITS_BLOCK), (0, 0)]).reshape(-1, LOGITS_BLOCK, 1, x.shape[-1]):
            yield self._head({"x": block}, self._other_weights)

    def compile_prefill_in(self, pool: Executor) -> None:
        """Each length delays a server's start, and only a prompt's last chunk is padded, so it compiles few."""
        self._warm_lengths = {min(length, self.chunk) for length in (32, 128, 512, self.chunk)}
        for length in self._warm_lengths:
            self.compile_in(pool, 1, length)

    def compile_in(self, pool: Executor, rows: int, length: int) -> int:
        tokens = self._token_batch([SlotInput(slot, [0] * length, 0, length) for slot in range(rows)])
        batch, per_layer_inputs = self._embed.compile_in(pool, tokens, self._other_weights)
        x = batch["x"]
        if length > 1:
            self._last_token.compile_in(pool, batch)
        elif rows == 1:
            block = np.zeros((LOGITS_BLOCK, *x.shape[1:]), x.dtype)
            self._head.compile_in(pool, {"x": block}, self._other_weights)
        for index, layer_type in enumerate(self._layer_types):
            self._layers[layer_type].compile_in(pool, *self._layer_arguments(index, batch, per_layer_inputs))
        last = jax.ShapeDtypeStruct((len(x), 1, x.shape[2]), x.dtype, sharding=x.sharding)
        return int(self._head.compile_in(pool, {"x": last}, self._other_weights).shape[-1])

    def _token_batch(self, slot_inputs: Sequence[SlotInput]) -> dict[str, Any]:
        """The input of the embedding. The first call also allocates the cache."""
        batch = self._padded_batch(slot_inputs)
        if not self._caches:
            self._caches = {owner: self._empty_cache(self._layer_types[owner]) for owner in set(self._cache_owners)}
        if self._images:
            batch |= self._images(slot_inputs, batch["x"].shape)
        return batch

    def _layer_arguments(self, index: int, batch: dict[str, Array], per_layer_inputs: list[Array] | None) -> Any:
        if per_layer_inputs:
            batch = batch | {"per_layer_input": per_layer_inputs[index]}
        return batch, self._caches[self._cache_owners[index]], *self._layer_weights[index]

    def _run_body(self, slot_inputs: Sequence[SlotInput]) -> dict[str, Array]:
        """Returns the batch, with the last layer's output as "x"."""
        batch, per_layer_inputs = self._embed(self._token_batch(slot_inputs), self._other_weights)
        compiled = {}
        for index, (layer_type, owner) in enumerate(zip(self._layer_types, self._cache_owners, strict=True)):
            arguments = self._layer_arguments(index, batch, per_layer_inputs)
            if layer_type not in compiled:
                compiled[layer_type] = self._layers[layer_type].compile(*arguments)
            batch["x"], self._caches[owner] = compiled[layer_type](*arguments)
        return dict(batch)

    def copy(self, sources: Mapping[int, int]) -> None:
        rows, places = padded_rows(list(sources), self._slots, self._replicas)
        pairs = np.full((2, rows), self._slots, np.int32)
        pairs[:, places] = np.array([list(sources), list(sources.values())]) % self._slots
        self._caches = self._copy({"target": pairs[0], "source": pairs[1]}, self._caches)

    def planned_bytes(self) -> int:
        """Bytes per device: the weights, the cache, and the largest scratch memory of any compiled program."""
        leaves = jax.tree.leaves([self._other_weights, self._layer_weights, self._caches])
        arrays = {id(one): one for one in leaves if isinstance(one, Array)}.values()  # Layers may share a stack.
        programs = (one for program in (self._head, *self._layers.values()) for one in program.compiled.values())
        scratch = max(one.memory_analysis().temp_size_in_bytes for one in programs)
        return int(scratch + sum(one.addressable_shards[0].data.nbytes for one in arrays))


def _last_token(batch: dict[str, Array]) -> Array:
    """A program of its own, so that the head compiles once for all lengths."""
    return batch["x"][jnp.arange(len(batch["x"])), batch["positions"].argmax(1), None]


def _copy_slots(slots: dict[str, Array], caches: dict[int, LayerCache]) -> Any:
    return jax.tree.map(lambda array: array.at[slots["target"]].set(array[slots["source"]], mode="drop"), caches)


class _ImageFeatures:
    """Encodes a prompt's images during prefill, one tile at a time, so one program serves any number of images."""

    def __init__(self, compiler: Compiler, layout: Layout, model_config: Any) -> None:
        def encode(batch: dict[str, Array], weights: Weights) -> Any:
            return _partial_model(layout, weights).image_features(batch["tile"][None])[0]

        self._program = Program(compiler, encode, out_shardings=layout.replicated)
        self._model_config = model_config

    def set_weights(self, weights: Weights) -> None:
        self._weights = weights
        self._last: dict[int, tuple[Any, int, np.ndarray]] = {}
        """Each slot's last (pixels, tile index, features), since the next prefill chunk may begin inside that tile."""
        if weights:
            side = self._model_config.image_size
            self._program.compile({"tile": np.zeros((side, side, 3), np.uint8)}, weights)

    def _tile_features(self, slot: int, pixels: Any, tile: int) -> np.ndarray:
        if slot in self._last:
            last_pixels, last_tile, features = self._last[slot]
            if last_pixels is pixels and last_tile == tile:
                return features
        features = np.asarray(self._program({"tile": pixels[tile]}, self._weights))
        self._last[slot] = pixels, tile, features
        return features

    def __call__(self, slot_inputs: Sequence[SlotInput], shape: tuple[int, int]) -> dict[str, np.ndarray]:
        """Returns the `image_features` that replace the inputs' image tokens, and their mask `is_image`.

        An image token that the model itself generated is not replaced.
        """
        image_token = self._model_config.image_token_id
        features = np.zeros((*shape, self._model_config.hidden_size), np.float32)
        is_image = np.zeros(shape, bool)
        for row, (slot, ids, start, end, pixels) in enumerate(slot_inputs):
            columns = [at - start for at in range(start, end) if ids[at] == image_token]
            if pixels is None or not columns:
                continue
            for index, column in enumerate(columns, ids[:start].count(image_token)):
                tile, offset = divmod(index, self._model_config.tile_tokens)
                if tile < len(pixels):
                    features[row, column] = self._tile_features(slot, pixels, tile)[offset]
                    is_image[row, column] = True
        return {"image_features": features, "is_image": is_image}
