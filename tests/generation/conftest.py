import jax
import pytest

import easylaunch
import tiny

ANSWERS = {"hi": "Hello 🎉 there, END of it", "none": "Nothing 👍🏽", "<eos>": "That is only text"}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`chat` is a run that knows ANSWERS by heart. `wild` is a folder of large random weights, with 512 ids."""
    folder = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        first = jax.devices()[:1]
        patch.setattr(jax, "devices", lambda *_: first)
        rows = [
            {"prompt": [{"role": "user", "content": one}], "completion": [{"role": "assistant", "content": answer}]}
            for one, answer in ANSWERS.items()
        ]
        data = {"path": tiny.jsonl("chats.jsonl", rows), "seq_len": 64, "packing": False, "chat_template": "plain"}
        model = {"hidden_size": 32, "attention": "vanilla"}
        tiny.train("chat", data=data, model=model, train={"steps": 150, "batch_size": 3}, log={"every": 150})
        model |= {"vocab_size": 512, "initializer_range": 0.4, "num_attention_heads": 4, "num_key_value_heads": 2}
        model |= {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
        model |= {"attn_logit_softcapping": 3.0, "max_position_embeddings": 400}
        data = {"path": "chats.jsonl", "seq_len": 64, "chat_template": "plain"}
        tiny.train("wild-run", data=data, model=model, train={"steps": 1}, optimizer={"lr": 0})
        easylaunch.export("wild-run", "wild")
    return folder


@pytest.fixture(scope="session")
def llama(models):
    """A folder that transformers made, with large random weights. Its greedy replies are printable."""
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"vocab_size": 264, "max_position_embeddings": 400, "bos_token_id": 257, "eos_token_id": 258}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, initializer_range=0.3))
    with torch.no_grad():
        model.lm_head.weight[127:] *= 0.05
        model.lm_head.weight[:33] *= 0.05
    model.save_pretrained(models / "llama")
    transformers.AutoTokenizer.from_pretrained(models / "wild").save_pretrained(models / "llama")
    return models / "llama"


@pytest.fixture(scope="session")
def answers():
    return ANSWERS


@pytest.fixture(scope="session")
def _loaded():
    return {}


@pytest.fixture
def wild(models, _loaded):
    return _loaded.get("wild") or _loaded.setdefault("wild", easylaunch.load(models / "wild", batch_size=4))


@pytest.fixture
def chat(models, _loaded):
    return _loaded.get("chat") or _loaded.setdefault("chat", easylaunch.load(models / "chat"))
