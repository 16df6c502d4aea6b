from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import easylaunch
import tiny
from easylaunch.build.model import build_model
from easylaunch.build.optimizer import build_schedule, build_updater
from easylaunch.reporting.log import Log


def updater_of(**sections):
    context = easylaunch.Context(tiny.config(**sections), Log("none"))
    context.total_steps, context.layout = context.config.train.steps, build_model(context)
    context.schedule = build_schedule(context)
    return build_updater(context)


def random_like(shapes, seed):
    chance = np.random.default_rng(seed)
    return {name: jnp.asarray(chance.normal(size=shape.shape), jnp.float32) for name, shape in shapes.items()}


def matrices(weights):
    return {name: weight.ndim == 2 for name, weight in weights.items()}


def muon_matrices(weights):
    hidden = optax.contrib.MuonDimensionNumbers(1, 0)
    return {name: hidden if "_proj" in name else None for name in weights}


REFERENCES = {
    "adamw": optax.adamw(0.01, 0.9, 0.95, weight_decay=0.1, mask=matrices),
    "lion": optax.lion(0.01, 0.9, 0.99, weight_decay=0.1, mask=matrices),
    "sgd": optax.chain(optax.add_decayed_weights(0.1, matrices), optax.sgd(0.01)),
    "adafactor": optax.adafactor(
        0.01, multiply_by_parameter_scale=False, weight_decay_rate=1e-3, weight_decay_mask=matrices
    ),
    "muon": optax.contrib.muon(0.01, weight_decay=0.1, consistent_rms=0.2, muon_weight_dimension_numbers=muon_matrices),
}


@pytest.mark.parametrize("kind", REFERENCES)
def test_stacked_layers_move_as_optax_moves_each_layer_alone(kind):
    updater = updater_of(optimizer={"type": kind}, model={"intermediate_size": 128, "hidden_size": 128})
    assert_moves_as(updater, REFERENCES[kind], "_proj" if kind == "muon" else "")


def assert_moves_as(updater, reference, among=""):
    layout, reference = updater.layout, optax.chain(optax.clip_by_global_norm(1.0), reference)
    weights = random_like(layout.shapes, 0)
    state, expected = updater.initialize(weights), layout.unstack(weights)
    expected_state, step, expected_step = reference.init(expected), jax.jit(updater), jax.jit(reference.update)
    for seed in (1, 2, 3):
        gradients = random_like(layout.shapes, seed)
        weights, state, _, _ = step(weights, state, gradients, 0.01, True)
        updates, expected_state = expected_step(layout.unstack(gradients), expected_state, expected)
        expected = optax.apply_updates(expected, updates)
    for name, weight in layout.unstack(weights).items():
        if among in name:
            np.testing.assert_allclose(weight, expected[name], atol=1e-5, err_msg=name)


GROUPS = {
    "ends": {"pattern": "embed|head", "lr_factor": 10, "weight_decay": 0},
    "first": {"pattern": r"layers\.0\.", "lr_factor": 0.5},
    "norms": {"pattern": r"layers\.1\..*norm", "weight_decay": 0.3},
}


@pytest.mark.parametrize("kind", ["adamw", "adafactor"])
def test_groups_move_as_a_separate_optax_optimizer_for_each(kind):
    def reference(lr, decay, mask=matrices):
        if kind == "adamw":
            return optax.adamw(lr, 0.9, 0.95, weight_decay=decay, mask=mask)
        return optax.adafactor(
            lr, multiply_by_parameter_scale=False, weight_decay_rate=lr * decay, weight_decay_mask=mask
        )

    def label(name):
        if "layers" not in name:
            return "rest" if "norm" in name else "ends"
        return "first" if ".0." in name else "norms" if "norm" in name else "rest"

    def real_matrices(weights):
        return {name: getattr(weight, "ndim", 0) == 2 for name, weight in weights.items()}

    parts = {"ends": reference(0.1, 0, None), "norms": reference(0.01, 0.3, None)}
    parts |= {"first": reference(0.005, 0.1, real_matrices), "rest": reference(0.01, 0.1, real_matrices)}
    by_hand = optax.partition(parts, lambda weights: {name: label(name) for name in weights})
    assert_moves_as(updater_of(optimizer={"type": kind, "groups": GROUPS}), by_hand)


@pytest.mark.parametrize(("base", "kind"), [(easylaunch.AdamW, "adamw"), (easylaunch.Muon, "muon")])
def test_a_built_in_optimizer_works_inside_a_users_chain(base, kind):
    @dataclass(frozen=True)
    class Halved(base):
        def create(self, context):
            return optax.chain(
                optax.masked(super().create(context), lambda weights: {name: "norm" not in name for name in weights}),
                optax.scale(0.5),
            )

    updater = updater_of(optimizer=Halved())
    assert_moves_as(updater, optax.chain(REFERENCES[kind], optax.scale(0.5)), "_proj")


@dataclass(frozen=True)
class OwnCreate(easylaunch.AdamW):
    def create(self, context):
        return optax.sgd(context.schedule)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"optimizer": {"groups": {"a": {"pattern": "nothing"}}}}, "groups.a.pattern: 'nothing' matches no weight"),
        (
            {"optimizer": {"groups": {"a": {"pattern": "mlp"}, "b": {"pattern": "up"}}}},
            "is in optimizer.groups.a and in",
        ),
        ({"optimizer": {"groups": {"a": {"pattern": "embed"}}}, "lora": {"rank": 2}}, "no weight that trains"),
        ({"optimizer": {"groups": {"a": {"lr_factor": 2}}}}, "groups.a.pattern has no default"),
        (
            {"optimizer": {"groups": {"a": {"pattern": "x", "lr_facter": 2}}}},
            "Did you mean optimizer.groups.a.lr_factor",
        ),
        ({"optimizer": OwnCreate(groups={"a": easylaunch.Group(pattern="mlp")})}, "groups.a is not applied"),
    ],
)
def test_a_group_that_would_do_nothing_or_is_ambiguous_is_refused(sections, message):
    with pytest.raises(easylaunch.ConfigError, match=message):
        updater_of(**sections)


def test_muon_leaves_embeddings_head_and_norms_to_adamw():
    def moved(kind):
        updater = updater_of(optimizer={"type": kind})
        weights, gradients = (random_like(updater.layout.shapes, seed) for seed in (0, 1))
        return jax.jit(updater)(weights, updater.initialize(weights), gradients, 0.01, True)[0]

    muon, adamw = moved("muon"), moved("adamw")
    assert {name for name in muon if not np.allclose(muon[name], adamw[name])} == {
        name for name in muon if "_proj" in name
    }


@dataclass
class PlainOptax:
    lr: float = 1e-3

    def create(self, context):
        return optax.adamw(context.schedule, weight_decay=0.1, mask=matrices)


@pytest.mark.parametrize("optimizer", [{"no_decay": [r"layers\.1\.mlp"]}, PlainOptax()])
def test_decay_shrinks_matrices_and_spares_stacked_norms(optimizer):
    updater = updater_of(optimizer=optimizer)
    ones = {name: jnp.ones(shape.shape) for name, shape in updater.layout.shapes.items()}
    zeros = jax.tree.map(jnp.zeros_like, ones)
    weights, _ = jax.lax.fori_loop(
        0, 1000, lambda _, now: updater(*now, zeros, 1e-3, True)[:2], (ones, updater.initialize(ones))
    )
    for name, weight in updater.layout.unstack(weights).items():
        spared = "norm" in name or (isinstance(optimizer, dict) and "layers.1.mlp" in name)
        np.testing.assert_allclose(weight, 1 if spared else 0.9048, atol=0 if spared else 1e-4, err_msg=name)


def test_state_dtype_halves_the_momentum_alone():
    state = updater_of(optimizer={"state_dtype": "bfloat16"}).shapes
    assert {x.dtype.name for x in state.mu.values()} == {"bfloat16"}
    assert {x.dtype.name for x in state.nu.values()} == {"float32"}


def test_frozen_weights_and_single_frozen_layers_keep_their_bits():
    start = {}
    watch = tiny.hook(on_start=lambda run: start.update(jax.device_get(run.state.weights | run.state.frozen)))
    state = tiny.train(train={"freeze": ["embed", r"layers\.0\."]}, hooks={"watch": watch}).state
    assert list(state.frozen) == ["model.embed_tokens.weight"] and "model.embed_tokens.weight" not in state.optimizer.mu
    for name, weight in tiny.stored("run", 6).items():
        same = [np.array_equal(*pair) for pair in zip(weight, start[name], strict=True)]
        assert same == [True, False] if "layers" in name else all(same) == ("embed" in name)


@pytest.mark.parametrize(
    "sections",
    [{"train": {"freeze": ["q_porj"]}}, {"optimizer": {"no_decay": ["q_porj"]}}, {"mesh": {"rules": {"q_porj": []}}}],
)
def test_a_pattern_that_matches_nothing_is_an_error(sections, workplace):
    with pytest.raises(easylaunch.ConfigError, match="'q_porj' matches no weight.*q_proj"):
        tiny.train(**sections)
    assert not (workplace / "run").exists()


def test_an_optimizer_that_ignores_the_schedule_is_told_so_and_its_own_rate_is_logged(capsys):
    @dataclass
    class Steady:
        lr: float = 0.5

        def create(self, context):
            return optax.sgd(self.lr)

    tiny.train(optimizer=Steady(0.25))
    assert "scheduler has no effect" in capsys.readouterr().err
    assert set(tiny.curve(key="train/lr").values()) == {0.25}
