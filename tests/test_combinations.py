"""Any two features meet in some run. It trains, resumes and exports, or else it is refused before anything is made."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import easylaunch
import tiny
from local_tasks import metrics, write_task
from pictures import MODELS, rows_for

STEPS = 30
FEATURES = {
    "model": ["transformer", *MODELS],
    "objective": ["lm", "dpo", "orpo", "flow"],
    "mesh": ["data", "fsdp", "sequence", "tensor"],
    "source": ["file", "stream", "mix"],
    "lora": [0, 2],
    "quantization": [None, "nf4"],
    "micro": [1, 4],
    "resume": [False, True],
}
REFUSED = {
    **{(("model", "image"), ("objective", one)): "needs objective.type flow" for one in ("lm", "dpo", "orpo")},
    **{(("model", one), ("objective", "flow")): "needs model.type image" for one in FEATURES["model"][:-1]},
    **{(("model", one), ("mesh", "sequence")): "mesh.sequence cannot split" for one in ("mamba", "rwkv")},
    (("model", "image"), ("source", "mix")): "needs data.type image_pairs",
    (("model", "image"), ("quantization", "nf4")): "unknown key model.quantization",
    (("lora", 0), ("quantization", "nf4")): "Set lora.rank",
}


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


EVERY = [dict(zip(FEATURES, values, strict=True)) for values in itertools.product(*FEATURES.values())]
SOUND = [case for case in EVERY if not pairs_in(case) & REFUSED.keys()]


def covering(cases):
    """Each case is the one that has the most pairs which are still missing."""
    pairs = list(map(pairs_in, cases))
    missing = set().union(*pairs)
    while missing:
        best = max(range(len(cases)), key=lambda number: len(pairs[number] & missing))
        missing -= pairs[best]
        yield cases[best]


def config_of(model, objective, mesh, source, lora, quantization, micro, resume):
    shape = MODELS.get(model, {"hidden_size": 16, "num_attention_heads": 2, "attention": "vanilla"})
    shape = (
        shape
        | {"type": model, "num_hidden_layers": 1, "dropout": 0}
        | ({"time_step_rank": 2} if model == "mamba" else {})
    )
    rows = {"path": tiny.jsonl("rows.jsonl", rows_for(model, pairs=objective in ("dpo", "orpo")))}
    data = {"sources": {"a": rows, "b": rows}, "type": "mix"} if source == "mix" else rows
    return {
        "run_dir": "run",
        "model": shape | ({"quantization": quantization} if quantization else {}),
        "data": data | {"seq_len": 48, "streaming": source == "stream"},
        "objective": {"type": objective},
        "mesh": {mesh: 2},
        "lora": {"rank": lora},
        "optimizer": {"lr": 2e-2},
        "train": {"steps": STEPS, "batch_size": 4, "micro_batch_size": micro},
        "log": {"every": 1, "tensorboard": False},
        "hooks": {"stop": tiny.signal_at(1)} if resume else {},
    }


@pytest.mark.slow
@pytest.mark.parametrize("case", list(covering(SOUND)), ids=lambda case: "-".join(map(str, case.values())))
@pytest.mark.sampled(4)
def test_it_works(case, devices):
    devices(2)
    config = config_of(**case)
    config["data"] |= {"eval_path": "rows.jsonl"}
    result = easylaunch.train(config)
    if case["resume"]:
        assert (result.status, result.step) == ("stopped", 1)
        result = easylaunch.resume("run", hooks=None)
    assert result.status == "finished" and list(tiny.curve()) == list(range(1, STEPS + 1))
    assert all(norm > 0 for norm in tiny.curve(key="train/grad_norm").values())
    # A new model knows nothing yet. ORPO adds a tenth of a penalty to the cross-entropy.
    fresh = {"lm": math.log(264), "dpo": math.log(2), "orpo": math.log(264) + math.log(2) / 10}
    if expected := fresh.get(case["objective"]):
        assert tiny.curve()[1] == pytest.approx(expected, abs=1e-4 if case["objective"] == "dpo" else 0.15)
    losses = list(tiny.curve().values())
    assert np.mean(losses[-5:]) < np.mean(losses[:2]) - 0.05

    exported = load_file(easylaunch.export("run", "out") / "model.safetensors")
    assert all(np.isfinite(one).all() and "lora" not in name and "codes" not in name for name, one in exported.items())
    # The export, on one device and with none of the features, scores the rows as the run did.
    devices(1)
    plain = {"model": {"pretrained": "out"}, "data": {"eval_path": "rows.jsonl", "seq_len": 48}}
    scores = easylaunch.evaluate(config=plain | {"objective": config["objective"], "train": {"batch_size": 4}})
    key = "chosen_logp" if case["objective"] == "dpo" else "loss"  # DPO's loss depends on its reference too.
    assert scores[key] == pytest.approx(result.metrics[f"eval/{key}"], rel=1e-4)


@pytest.mark.parametrize(("pair", "message"), REFUSED.items(), ids=str)
def test_it_is_refused_up_front(pair, message):
    case = next(case for case in EVERY if pairs_in(case) & REFUSED.keys() == {pair})
    with pytest.raises(easylaunch.ConfigError) as raised:
        easylaunch.train(config_of(**case))
    assert message in str(raised.value) and not Path("run").exists()


LAYERS = {
    "dense": {},
    "experts": {"num_experts": 4, "num_experts_per_tok": 2},
    "hybrid": {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
}
TABLE = """
model    objective  mesh      source  adapter  start   scores   micro  rows  ramp  groups
dense    lm         sequence  mix     -        branch  -        1      ids   yes   no
dense    kto        tensor    mix     lora     branch  -        4      text  yes   yes
dense    reward     tensor    mix     qlora    resume  -        1      text  yes   no
dense    classify   fsdp      stream  -        resume  -        4      text  yes   no
dense    grpo       sequence  stream  lora     branch  tasks    1      text  no    yes
dense    distill    sequence  file    -        resume  metrics  1      text  yes   yes
experts  lm         fsdp      stream  lora     resume  metrics  4      text  no    yes
experts  kto        sequence  file    -        resume  tasks    1      text  no    yes
experts  reward     fsdp      file    lora     branch  -        1      text  no    no
experts  classify   sequence  mix     qlora    resume  -        1      text  yes   yes
experts  grpo       tensor    file    -        resume  metrics  4      text  yes   no
experts  distill    tensor    stream  qlora    branch  -        4      ids   no    no
hybrid   lm         tensor    file    qlora    resume  tasks    4      ids   yes   yes
hybrid   kto        fsdp      stream  qlora    branch  metrics  1      text  yes   no
hybrid   reward     sequence  stream  -        branch  -        4      text  no    yes
hybrid   classify   tensor    file    lora     branch  -        1      text  no    yes
hybrid   grpo       fsdp      mix     qlora    branch  -        1      text  yes   no
hybrid   distill    fsdp      mix     lora     branch  tasks    4      ids   no    no
"""
"""A model with experts always has an expert axis too."""
COLUMNS, *ROWS = map(str.split, TABLE.strip().splitlines())
WORDS = {"-": None, "no": False, "yes": True, "1": 1, "4": 4}
POST_TRAINING = [{name: WORDS.get(word, word) for name, word in zip(COLUMNS, row, strict=True)} for row in ROWS]
ONLY_FOR_TEXT = {
    *((("objective", one), ("rows", "ids")) for one in ("kto", "reward", "classify", "grpo")),
    (("scores", "metrics"), ("rows", "ids")),
}
NO_SCORES = {
    **{
        (("objective", one), ("scores", key)): "generates text"
        for one in ("reward", "classify")
        for key in ("tasks", "metrics")
    },
    (("source", "mix"), ("scores", "metrics")): "Set eval.prompts",
}


def test_the_table_has_every_pair_that_is_possible():
    options = [(name, value) for name in COLUMNS for value in {case[name] for case in POST_TRAINING}]
    pairs = {(one, other) for one, other in itertools.combinations(options, 2) if one[0] != other[0]}
    assert pairs - set().union(*map(pairs_in, POST_TRAINING)) == NO_SCORES.keys() | ONLY_FOR_TEXT


def post_training_config(model, objective, mesh, source, adapter, start, scores, micro, rows, ramp, groups):
    config = config_of(
        "transformer", objective, mesh, source, 2 if adapter else 0, "nf4" if adapter == "qlora" else None, micro, False
    )
    extra = {
        "kto": lambda n: {"label": n % 2 == 0},
        "reward": lambda n: {"chosen": "a", "rejected": "no", "completion": None},
        "classify": lambda n: {"label": "odd" if n % 2 else "even"},
    }.get(objective, lambda n: {})
    tiny.jsonl("rows.jsonl", [row | extra(n) for n, row in enumerate(rows_for("transformer"))])
    Path("judge.py").write_text("def low(completion_ids): return [-ids[0] / 264 for ids in completion_ids]")
    config["model"] |= LAYERS[model]
    config["train"]["steps"] = 4
    config["data"] |= {"eval_path": "rows.jsonl"}
    config["eval"] = {"max_batches": 1}
    if model == "experts":
        config["mesh"]["expert"] = 2
    if ramp:  # Its last batch of 4 comes after the checkpoint.
        config["train"] |= {"batch_size": 8, "batch_ramp": {3: 4}}
    if groups:
        config["optimizer"]["groups"] = {"slow": {"pattern": "up_proj", "lr_factor": 0.5}}
    if rows == "ids":
        np.tile(np.array([*b"some text", 258], np.uint16), 100).tofile("ids.bin")
        config["data"]["eval_path"] = "ids.bin"
        for one in config["data"].get("sources", {"": config["data"]}).values():
            one |= {"path": "ids.bin", "eos_id": 258}
    if objective == "grpo":
        config["objective"] |= {"rewards": ["judge.py:low"], "num_generations": 2, "beta": 0.1}
        for one in config["data"].get("sources", {"": config["data"]}).values():
            one["max_completion_length"] = 3
    if objective == "classify" and source != "file":
        config["model"]["labels"] = ["even", "odd"]
    if objective == "distill":
        config["objective"]["teacher"] = "base"
    if scores == "metrics":
        config["eval"] |= {"metrics": ["judge.py:low"], "max_tokens": 3}
    if scores == "tasks":
        rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
        config["eval"]["tasks"] = [
            write_task(".", "prose", [{"text": "a1 a2"}], **rolling, metric_list=metrics("bits_per_byte"))
        ]
    return config


@pytest.mark.slow
@pytest.mark.parametrize("case", POST_TRAINING, ids=lambda case: "-".join(map(str, case.values())))
@pytest.mark.sampled(5)
def test_post_training_works(case, devices, made):
    """The second half of a run is made again, from its checkpoint."""
    devices(4 if case["model"] == "experts" else 2)
    config = post_training_config(**case) | {"checkpoint": {"every": 2, "keep": 2}}
    result = easylaunch.train(config)
    assert result.status == "finished" and all(norm > 0 for norm in tiny.curve(key="train/grad_norm").values())
    weights = tiny.stored("run", 4)
    if case["start"] == "branch":
        again = easylaunch.train(config | {"run_dir": "branch", "train": config["train"] | {"branch_from": "run@2"}})
    else:
        again = easylaunch.resume("run@2")
    tiny.assert_same_bits(tiny.stored(again.run_dir, 4), weights)
    key = {None: "loss", "tasks": "prose/bits_per_byte", "metrics": "replies/low"}[case["scores"]]
    assert again.metrics[f"eval/{key}"] == result.metrics[f"eval/{key}"]
    exported = load_file(easylaunch.export("run", "out") / "model.safetensors")
    assert all(np.isfinite(one).all() and "lora" not in name and "codes" not in name for name, one in exported.items())


@pytest.mark.parametrize(("pair", "message"), NO_SCORES.items(), ids=str)
def test_scores_are_refused_up_front(pair, message):
    case = POST_TRAINING[0] | {"rows": "text", "source": "file"} | dict(pair)
    with pytest.raises(easylaunch.ConfigError, match=message):
        easylaunch.train(post_training_config(**case))
