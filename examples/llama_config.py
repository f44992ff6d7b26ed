"""A Llama or Qwen2 folder's config.json, as transformers reads it. For llama.py."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Settings that change results, with the values that are implemented. None is one that is left out.
IMPLEMENTED = {
    "model_type": ["llama", "qwen2"],
    "architectures": [None, ["LlamaForCausalLM"], ["LLaMAForCausalLM"], ["Qwen2ForCausalLM"]],
    "hidden_act": [None, *ACTIVATIONS],
    "attention_dropout": [None, 0],
    "is_causal": [None, True],
    "rope_type": [None, "default", "linear", "llama3"],
    "rope_interleaved": [None, False],
    "partial_rotary_factor": [None, 1],
    "use_mrope": [None, False],
    "per_layer_config": [None],
    "quantization_config": [None],
    "auto_map": [None],  # the model has code of its own
}


class Config(NamedTuple):
    words: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    windows: list[int | None]
    """For each layer: how far back it sees, if there is a limit."""
    angles: np.ndarray
    epsilon: float
    activation: str
    biases: set[str]
    """The projections that have one, such as "q" or "gate"."""
    is_tied: bool
    longest: int


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    try:
        return _parse(json.loads(path.read_bytes()))
    except OSError as error:
        raise SystemExit(f"error: cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise SystemExit(f"error: {path} lacks {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise SystemExit(f"error: {path}: {error}") from None


def _parse(given: dict[str, Any]) -> Config:
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("rope_parameters for each kind of layer are not implemented")
    config = {**given, "rope_type": rope.get("type"), **rope}
    for name, values in IMPLEMENTED.items():
        _require(name, config.get(name), values)
    if config["model_type"] == "qwen2":
        biases, longest, key_heads = {"q", "k", "v"}, 32768, config.get("num_key_value_heads", 32)
    else:
        biases = {"q", "k", "v", "o"} if config.get("attention_bias") else set()
        biases |= {"gate", "up", "down"} if config.get("mlp_bias") else set()
        longest, key_heads = 2048, config.get("num_key_value_heads")
    width, heads = config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim") or width // heads
    return Config(
        words=config["vocab_size"],
        width=width,
        hidden=config["intermediate_size"],
        heads=heads,
        key_heads=key_heads or heads,
        head_size=size,
        windows=_windows(config),
        angles=_angles(config, size),
        epsilon=config.get("rms_norm_eps", 1e-6),
        activation=ACTIVATIONS[config.get("hidden_act") or "silu"],
        biases=biases,
        is_tied=bool(config.get("tie_word_embeddings")),
        longest=config.get("max_position_embeddings", longest),
    )


def _require(name: str, value: object, values: list) -> None:
    if value not in values:
        choices = " or ".join(json.dumps(each) for each in values[values[0] is None :] or [None])
        raise ValueError(f"{name} is {json.dumps(value)}, and only {choices} is implemented")


def _windows(config: dict[str, Any]) -> list[int | None]:
    count, first = config["num_hidden_layers"], config.get("max_window_layers", 28)
    if config["model_type"] == "llama":
        _require("sliding_window", config.get("sliding_window"), [None])
    slides = config["model_type"] == "qwen2" and config.get("use_sliding_window")
    window = config.get("sliding_window", 4096) if slides else None
    kinds = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    for kind in (named := config.get("layer_types") or []):
        _require("one of layer_types", kind, list(kinds))
    if named and len(named) != count:
        raise ValueError(f"layer_types has {len(named)} layers, and num_hidden_layers is {count}")
    return [kinds[kind] for kind in named] or [window if n >= first else None for n in range(count)]


def _angles(config: dict[str, Any], size: int) -> np.ndarray:
    """How far each pair of a head's features turns from one position to the next."""
    if size % 2:
        raise ValueError(f"head_dim is {size}, and must be even")
    # Rounded to float32 where transformers rounds: long sequences multiply the last bit.
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    angles = 1 / (config.get("rope_theta", 1e4) ** exponents.astype(float)).astype(np.float32)
    if config["rope_type"] == "linear":
        return angles / config["factor"]
    if config["rope_type"] == "llama3":  # pairs that turn seldom are slowed, and fast ones are not
        length = config.get("original_max_position_embeddings") or config["max_position_embeddings"]
        limits = config["low_freq_factor"], config["high_freq_factor"]
        return angles * np.interp(angles * length / (2 * np.pi), limits, (1 / config["factor"], 1))
    return angles
