"""A model as a flat dict of named weights, each with its shape and sharding.

Repeated layers are stored stacked, as `model.layers.mlp.up_proj.weight` with the layers as a first axis. Patterns,
partition rules and optimizers see each layer's slice, or "member", instead: `model.layers.0.mlp.up_proj.weight`.
`stack_names` has the rules.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easylaunch.config.tree import dotted
from easylaunch.errors import ConfigError
from easylaunch.models.layers import Linear, stack_of, stacks_in
from easylaunch.models.quantization import Codes
from easylaunch.models.reports import Buffer
from easylaunch.models.stack_names import layers_in, member_names
from easylaunch.parallel.rules import Rule, partition, rule_for

Weights = dict[str, Array]


def _flat(model: Any) -> tuple[Any, dict[tuple[Any, ...], Any]]:
    if not isinstance(model, nnx.Module):
        raise ConfigError(f"The model's create gave a {type(model).__name__}. Return a flax.nnx.Module.")
    graph, state = nnx.split(model)
    return graph, dict(nnx.to_flat_state(state))


def _density(variable: Any) -> int:
    if isinstance(variable, Codes):
        return variable.per_byte
    return 1 if isinstance(variable, nnx.Param) else 0


def _refuse_bare_arrays(modules: dict[str, nnx.Module], flat: dict[tuple[Any, ...], Any]) -> None:
    """NNX takes a traced array that is in no variable for a static value, which then outlives the trace."""
    stored = set(map(dotted, flat))
    for path, module in modules.items():
        for attribute, value in vars(module).items():
            if isinstance(value, jax.core.Tracer) and (name := f"{path}.{attribute}".lstrip(".")) not in stored:
                advice = "Wrap it in nnx.Param to train it, or in easylaunch.nn.Buffer to keep it constant."
                raise ConfigError(f"The model's {name} is a bare JAX array. {advice}")


class Layout:
    """The names, shapes and shardings of a model's weights. `build` is only traced: `initialize` makes the weights."""

    def __init__(self, build: Callable[[Array], Any], mesh: Mesh, rules: Mapping[str, Any]) -> None:
        self._build, self.mesh = build, mesh
        self.notices: list[str] = []
        self.rules: dict[str, Rule] = {}
        with jax.set_mesh(mesh):
            jax.eval_shape(self._survey, np.uint32(0))
        self.check_patterns("mesh.rules", rules)
        self.shapes: dict[str, jax.ShapeDtypeStruct] = {}
        """Each weight's shape, dtype and sharding, by stored name."""
        for name, shape in self._shapes.items():
            members = self.members(name)
            member_shape = self.member_shape(name)
            self.rules[name] = rule_for(members, member_shape, [*rules.items(), *self._own_rules(name)])
            spec = partition(self.rules[name], member_shape, mesh.shape, members[0], self.notices)
            if self.is_stacked(name):
                spec = [None, *spec]
            sharding = NamedSharding(mesh, PartitionSpec(*spec))
            self.shapes[name] = jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)

    def _survey(self, seed: Array) -> None:
        model = self._build(seed)
        self._graph, flat = _flat(model)
        modules = {dotted(path): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)}
        _refuse_bare_arrays(modules, flat)
        self._rules = {path: dict(getattr(module, "partition_rules", {})) for path, module in modules.items()}
        self._stacks = stacks_in(model)
        self._shares = {path: module.active_share for path, module in modules.items() if isinstance(module, Linear)}
        self.buffers: dict[str, dict[str, Any]] = {
            dotted(path): node.get_metadata()
            for path, node in flat.items()
            if isinstance(node, Buffer) and node.get_metadata().get("rule")
        }
        """The `report` and the `rule` of each `Buffer` that changes after a step."""
        self._nodes = {path: jax.tree.structure(node) for path, node in flat.items()}
        shapes = {path: jax.tree.leaves(node)[0] for path, node in flat.items()}
        shapes = {path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for path, leaf in shapes.items()}
        self._random = {path: shapes.pop(path) for path, node in flat.items() if isinstance(node, nnx.RngState)}
        self._shapes = {dotted(path): shape for path, shape in shapes.items()}
        self.parameters = [dotted(path) for path, node in flat.items() if isinstance(node, nnx.Param)]
        """The names of the weights that can be trained."""
        self.density = {dotted(path): _density(node) for path, node in flat.items()}
        """For each weight, the parameters per stored element: 2 for 4-bit codes, 0 for non-parameters, else 1."""
        if statistics := [dotted(path) for path, node in flat.items() if isinstance(node, nnx.BatchStat)]:
            raise ConfigError(
                f"The model's {statistics[0]} depends on how a batch is split. Use LayerNorm or GroupNorm."
            )

    def _own_rules(self, name: str) -> list[tuple[str, Any]]:
        """The partition rules of the modules that hold a weight, from the innermost to the whole model."""
        parts = name.split(".")
        holders = (".".join(parts[:end]) for end in reversed(range(len(parts))))
        return [rule for holder in holders for rule in self._rules.get(holder, {}).items()]

    def active_share(self, name: str) -> float:
        """The fraction of a weight that one token uses, which is below 1 for routed experts."""
        return self._shares.get(name.rpartition(".")[0], 1.0)

    @property
    def active_size(self) -> int:
        return round(sum(one.size * self.density[name] * self.active_share(name) for name, one in self.shapes.items()))

    @property
    def size(self) -> int:
        return sum(shape.size * self.density[name] for name, shape in self.shapes.items())

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def is_stacked(self, name: str) -> bool:
        return stack_of(name, self._stacks) is not None

    def members(self, name: str) -> list[str]:
        stack = stack_of(name, self._stacks)
        return member_names(name, stack, self._shapes[name].shape[0]) if stack else [name]

    def layers(self, name: str) -> list[int]:
        """The layers that a stacked weight holds. Empty for any other weight."""
        stack = stack_of(name, self._stacks)
        return layers_in(stack, self._shapes[name].shape[0]) if stack else []

    def member_shape(self, name: str) -> tuple[int, ...]:
        """A weight's shape without the layer axis, if it has one."""
        shape = self._shapes[name].shape
        return shape[1:] if self.is_stacked(name) else shape

    def member_rank(self, name: str) -> int:
        return len(self.member_shape(name))

    def where(self, name: str, test: Callable[[str], float]) -> np.ndarray:
        """Applies `test` to each member's name, and returns an array that broadcasts against the stored weight."""
        mask = np.array([test(member) for member in self.members(name)])
        ones = [1] * self.member_rank(name)
        return mask.reshape([-1, *ones] if self.is_stacked(name) else ones)

    def check_patterns(self, key: str, patterns: Iterable[str]) -> None:
        names = [member for name in self._shapes for member in self.members(name)]
        examples = ", ".join(self.members(name)[0] for name in list(self._shapes)[:16])
        if unmatched := [pattern for pattern in patterns if not any(re.search(pattern, name) for name in names)]:
            raise ConfigError(
                *(f"{key}: {pattern!r} matches no weight. Weights are named {examples}." for pattern in unmatched)
            )

    def unstack(self, weights: Weights) -> Weights:
        return {
            member: weight[layer] if self.is_stacked(name) else weight
            for name, weight in weights.items()
            for layer, member in enumerate(self.members(name))
        }

    def restack(self, members: Weights, names: Iterable[str]) -> Weights:
        return {
            name: jnp.stack([members[one] for one in self.members(name)]) if self.is_stacked(name) else members[name]
            for name in names
        }

    @functools.cached_property
    def _owners(self) -> dict[tuple[str, tuple[int, ...]], str]:
        owners = {(name, shape.shape): name for name, shape in self.shapes.items()}
        for name in filter(self.is_stacked, self.shapes):
            owners |= {(member, self.shapes[name].shape[1:]): name for member in self.members(name)}
        return owners

    def owner(self, path: tuple[Any, ...], shape: tuple[int, ...]) -> str | None:
        """The stored weight that a pytree leaf belongs to: the leaf has its name and shape, or those of one member."""
        found = (self._owners.get((getattr(part, "key", ""), tuple(shape))) for part in reversed(path))
        return next(filter(None, found), None)

    def placed(self, tree: Any) -> Any:
        """The shapes of `tree` with shardings. A leaf is sharded like its `owner`, or replicated if it has none."""

        def place(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
            like = self.shapes.get(self.owner(path, leaf.shape) or "")
            spec = like.sharding.spec[like.ndim - len(leaf.shape) :] if like is not None else ()
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(self.mesh, PartitionSpec(*spec)))

        return jax.tree.map_with_path(place, tree)

    def initialize(self, seed: int, names: Iterable[str] | None = None) -> Weights:
        """Initializes the weights. Each device computes its own shards, and the values do not depend on the mesh."""
        wanted = {name: self.shapes[name] for name in (self.shapes if names is None else names)}

        def weights(seed: Array) -> Weights:
            flat = _flat(self._build(seed))[1]
            return {dotted(path): jax.tree.leaves(node)[0] for path, node in flat.items() if dotted(path) in wanted}

        # This runs once, and on a CPU full XLA optimization takes far longer than running it.
        is_optimized = not jax.config.values.get("jax_disable_most_optimizations")
        is_cpu = self.mesh.devices.flat[0].platform == "cpu"
        options = {"xla_backend_optimization_level": 1} if is_cpu and is_optimized else {}
        with jax.set_mesh(self.mesh):
            return jax.jit(weights, out_shardings=shardings(wanted), compiler_options=options)(np.uint32(seed))

    def model(self, weights: Weights, key: Array | None = None) -> Any:
        """The module with these weights. `key` puts it in training mode, and seeds any `nnx.Rngs` that it keeps."""
        leaves = {path: weights[dotted(path)] for path in self._nodes if path not in self._random}
        for index, (path, shape) in enumerate(self._random.items()):
            if jnp.issubdtype(shape.dtype, jax.dtypes.prng_key):
                own = jax.random.fold_in(jax.random.key(0) if key is None else key, 2**31 + index)
                leaves[path] = jax.random.split(own, math.prod(shape.shape)).reshape(shape.shape)
            else:
                leaves[path] = jnp.zeros(shape.shape, shape.dtype)
        state = nnx.from_flat_state(
            {path: jax.tree.unflatten(node, [leaves[path]]) for path, node in self._nodes.items()}
        )
        model = nnx.merge(self._graph, state)
        if key is None:
            model.eval()
        else:
            model.train()
        return model


def shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)
