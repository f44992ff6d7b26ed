"""examples/llama.py on tiny random models, against the architecture written out in NumPy."""

import importlib
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_close
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import gluon_seeded as gs

from mxnet import nd

TEXT = "the café sold tea ,\nand 店 sold the хлеб .\n" * 40
WORDS = ["<s>", "<unk>", *sorted(set(TEXT.split()))]
LLAMA = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 40,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}


@pytest.fixture
def llama(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT, "utf-8")
    yield importlib.import_module("llama")
    for name in ("llama", "llama_config", "common"):
        del sys.modules[name]


@pytest.fixture
def run(llama, monkeypatch, capsys):
    def run(*more):
        given = "--model model --text text --length 20 --steps 6 --budget 0.5 --rate 0.01"
        monkeypatch.setattr(sys, "argv", ["llama", *given.split(), *more])
        llama.main()
        return capsys.readouterr()

    return run


def publish(changes=(), biases="", size=4):
    """Write a model's folder, in two shards, and return its tensors."""
    config, rng = LLAMA | dict(changes), np.random.default_rng(0)
    shapes = {"model.embed_tokens.weight": (len(WORDS), 16), "model.norm.weight": (16,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": (len(WORDS), 16)}
    parts = {"q": (4 * size, 16), "k": (2 * size, 16), "v": (2 * size, 16), "o": (16, 4 * size)}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.{n}_layernorm.weight": (16,) for n in ("input", "post_attention")}
        for name, shape in (parts | {"gate": (24, 16), "up": (24, 16), "down": (16, 24)}).items():
            stem = f"{layer}.{'self_attn' if name in parts else 'mlp'}.{name}_proj"
            shapes[f"{stem}.weight"] = shape
            shapes |= {f"{stem}.bias": shape[:1]} if name in biases.split() else {}
    tensors = {name: rng.standard_normal(shape, "f") / 2 for name, shape in shapes.items()}
    homes = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    (folder := Path("model")).mkdir()
    for home in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == home}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tensors


def tensors_in(folder):
    return {k: v for path in Path(folder).glob("*.safetensors") for k, v in load_file(path).items()}


def true_logits(tensors, ids, angles=(1, 0.01), windows=(99, 99)):
    def linear(x, name):
        return x @ tensors[f"{name}_proj.weight"].T + tensors.get(f"{name}_proj.bias", 0)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"]

    table, time, size = tensors["model.embed_tokens.weight"], np.arange(len(ids)), 2 * len(angles)
    x, turns, age = (
        table[ids].astype("d"),
        np.exp(1j * np.outer(time, angles)),
        time[:, None] - time,
    )
    for layer, window in zip(("model.layers.0", "model.layers.1"), windows):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(y, f"{layer}.self_attn.{n}").reshape(len(x), -1, size) for n in "qkv")
        q, k = ((a[..., : size // 2] + 1j * a[..., size // 2 :]) * turns[:, None] for a in (q, k))
        scores = np.einsum("thd,shd->hts", q, k.repeat(2, 1).conj()).real / size**0.5
        shares = np.exp(scores) * (age >= 0) * (age < window)
        mixed = np.einsum("hts,shd->thd", shares / shares.sum(2, keepdims=True), v.repeat(2, 1))
        x = x + linear(mixed.reshape(len(x), -1), f"{layer}.self_attn.o")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(y, f"{layer}.mlp.{n}") for n in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down")
    return norm(x, "model.norm") @ tensors.get("lm_head.weight", table).T


@pytest.mark.parametrize(
    ("changes", "biases", "truth"),
    [
        ({}, "", {}),
        ({"attention_bias": True, "tie_word_embeddings": False}, "q k v o", {}),
        ({"mlp_bias": True, "rope_theta": 100}, "gate up down", {"angles": (1, 0.1)}),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "", {"angles": (0.5, 0.005)}),
        # 0.2 makes 1.273 turns in 40 positions: 9.11% of the way from slowed to unchanged.
        (
            {"head_dim": 6, "rope_parameters": LLAMA_3 | {"rope_theta": 125}},
            "",
            {"angles": (1, 0.2 * (0.09108 + 0.90892 / 8), 0.04 / 8)},
        ),
        ({"model_type": "qwen2", "sliding_window": 3, "max_window_layers": 0}, "q k v", {}),
        ({"model_type": "qwen2", **SLIDING}, "q k v", {"windows": (99, 3)}),
        (
            {
                "model_type": "qwen2",
                **SLIDING,
                "layer_types": ["sliding_attention", "full_attention"],
            },
            "q k v",
            {"windows": (3, 99)},
        ),
    ],
)
def test_logits_with_and_without_a_cache(llama, changes, biases, truth):
    tensors, ids = publish(changes, biases, changes.get("head_dim", 4)), np.arange(12) * 5 % 11
    net, expected = llama.load(Path("model"), 0.1), true_logits(tensors, ids, **truth)
    assert_close(net.lm_head(net(nd.array([ids])))[0], expected)
    caches = [gs.nn.KeyValueCache() for _ in net.layers]
    parts = [net(nd.array([part]), caches) for part in np.split(ids, [10, 11])]
    assert_close(net.lm_head(nd.concat(*parts, dim=1))[0], expected)


def test_it_learns_samples_and_merges(llama, run):
    publish()
    out, err = run("--steps", "20")
    tuned, base = map(float, re.search(r"loss: ([\d.]+) \(the base: ([\d.]+)", out).groups())
    assert tuned < 0.5 * base and "100%|" in err
    assert len(sample := out.splitlines()[1].split()) > 60 and set(sample) <= set(WORDS)
    windows = llama.windows_of(TEXT, llama.read_tokenizer(Path("llama-tuned")), 20)
    assert not windows[:, 0].any()
    losses = []
    for window in windows[len(windows) * 9 // 10 :]:
        logits = true_logits(tensors_in("llama-tuned"), window[:-1])
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(20), window[1:]])
    assert np.mean(losses) == pytest.approx(tuned, abs=1e-3)
    assert {p.name for p in Path().glob("llama-tuned*")} == {"llama-tuned", "llama-tuned.ckpt"}


def test_a_run_that_ctrl_c_stopped_ends_as_one_that_it_did_not(llama, run, monkeypatch):
    publish()
    run("--out", "whole")
    step = llama.train_step

    def interrupted(net, trainer, window):
        if trainer.optimizer.num_update == 3:
            raise KeyboardInterrupt
        return step(net, trainer, window)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llama, "train_step", interrupted)
        run()
    assert "resuming" not in run("--length", "10").out
    Path("text").write_text(TEXT.replace("\n", "\r\n"), "utf-8-sig")
    assert "resuming after step 3" in run().out
    np.testing.assert_equal(tensors_in("llama-tuned"), tensors_in("whole"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma"}, 'model_type is "gemma"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"rope_scaling": {"type": "yarn"}}, 'rope_type is "yarn"'),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {}}}, "each kind of layer"),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"max_position_embeddings": 8}, "--length must be at most 8"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(run, changes, cause):
    publish(changes)
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        run()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("text", b"the tea", "too short"),
        ("text", TEXT.encode("utf-16"), "not UTF-8"),
        ("text", "the tea ".encode("utf-16-le") * 99, "not UTF-8"),
        ("model/config.json", b"{", "config.json"),
        ("model/tokenizer.json", b"", "tokenizer.json"),
    ],
    ids=["short", "utf-16", "no-mark", "config", "tokenizer"],
)
def test_a_bad_file_gets_one_line(run, name, content, cause):
    publish()
    Path(name).write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: .*{cause}.*$"):
        run()


@pytest.mark.parametrize("option", ["--length=0", "--rate=2", "--out=model", "--out=text"])
def test_a_bad_option_is_named(run, capsys, option):
    with pytest.raises(SystemExit):
        run(option)
    assert f"error: {option.split('=')[0]} must" in capsys.readouterr().err
