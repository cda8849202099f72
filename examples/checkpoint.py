"""Reads a Llama checkpoint in Hugging Face's format, from a folder or the hub."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import huggingface_hub
import jax.numpy as jnp
import jinja2.sandbox
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx
from jax.typing import DTypeLike

from examples.llama import Llama, LlamaConfig

# Options that change what a model computes, each with the only value that `Llama` implements.
_FIXED_OPTIONS = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "auto_map": None,
    "quantization_config": None,
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "is_causal": True,
    "sliding_window": None,
    "rope_scaling": None,
    "rope_type": "default",
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
}
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000, "tie_word_embeddings": False}
_STORED_NAMES = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "o_proj",
    **{name: f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj")},
}


class CheckpointError(ValueError):
    """A checkpoint that cannot be found, read or run."""


class Tokenizer:
    """Text to ids and back, with the checkpoint's chat template if it has one."""

    def __init__(self, folder: Path) -> None:
        path = _existing(folder / "tokenizer.json")
        try:
            stored = tokenizers.Tokenizer.from_file(str(path))
            # Version 1.0 moved `encode` and `decode`, and transformers still installs older ones.
            self._codec = stored.compile() if hasattr(stored, "compile") else stored
        except Exception as error:  # Older versions raise nothing narrower.
            raise CheckpointError(f"{path}: {error}") from None

        settings = _read_json(folder / "tokenizer_config.json", required=False)
        template_file = folder / "chat_template.jinja"
        self._template = settings.get("chat_template")
        if template_file.is_file():
            self._template = template_file.read_text(encoding="utf-8")
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and token
        }

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        """With `chat`, the prompt is a user's message, and the ids end where the answer starts."""
        if chat and self._template is not None:
            # A template writes its own special tokens.
            return self._codec.encode(self._as_chat(prompt), add_special_tokens=False).ids
        return self._codec.encode(prompt).ids

    def decode(self, ids: list[int]) -> str:
        return self._codec.decode(ids, skip_special_tokens=True)

    def _as_chat(self, prompt: str) -> str:
        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        # A template is downloaded code, hence the sandbox.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            if not isinstance(self._template, str):
                refuse(f"it must be one string, got a {type(self._template).__name__}")
            return environment.from_string(self._template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                raise_exception=refuse,
                **self._special_tokens,
            )
        except jinja2.TemplateError as error:
            raise CheckpointError(f"the chat template cannot be applied: {error}.") from None


class Checkpoint(NamedTuple):
    model: Llama
    tokenizer: Tokenizer
    stop_ids: tuple[int, ...]


def load(name_or_folder: str, dtype: DTypeLike) -> Checkpoint:
    folder = _fetch(name_or_folder, "*config.json", "tokenizer.json", "chat_template.jinja")
    settings = _read_json(folder / "config.json")
    config, tokenizer = _config(settings), Tokenizer(folder)
    generation = _read_json(folder / "generation_config.json", required=False)
    eos = generation.get("eos_token_id", settings.get("eos_token_id"))
    stop_ids = tuple(eos) if isinstance(eos, list) else () if eos is None else (eos,)

    # The weights come last, so that a model which cannot run costs no large download.
    tensors = _read_tensors(_fetch(name_or_folder, "model*.safetensors"))
    return Checkpoint(_model(config, tensors, dtype), tokenizer, stop_ids)


def _fetch(name_or_folder: str, *patterns: str) -> Path:
    if Path(name_or_folder).is_dir():
        return Path(name_or_folder)
    try:
        return Path(huggingface_hub.snapshot_download(name_or_folder, allow_patterns=[*patterns]))
    except huggingface_hub.errors.HFValidationError:
        raise CheckpointError(f"{name_or_folder} is not a folder, or a model's name.") from None
    except OSError as error:
        raise CheckpointError(
            f"{name_or_folder} is not a folder, and the hub did not supply it: {error}"
        ) from None


def _config(settings: dict[str, Any]) -> LlamaConfig:
    # transformers 5 gathers the rotary options in one table, where `type` is an old spelling.
    rotary = settings.get("rope_parameters") or {}
    rotary = {"rope_type" if key == "type" else key: value for key, value in rotary.items()}
    given = {key: value for key, value in (settings | rotary).items() if value is not None}
    for key, supported in _FIXED_OPTIONS.items():
        if given.get(key, supported) != supported:
            raise CheckpointError(
                f"config.json: {key} must be {json.dumps(supported)}, as nothing else is "
                f"implemented, got {json.dumps(given[key])}."
            )
    if unknown := rotary.keys() - {"rope_theta", *_FIXED_OPTIONS}:
        raise CheckpointError(f"config.json: rope_parameters.{min(unknown)} is not implemented.")

    values = _DEFAULTS | given
    heads = _checked(values, "num_attention_heads", int)
    values.setdefault("num_key_value_heads", heads)
    values.setdefault("head_dim", _checked(values, "hidden_size", int) // heads)
    fields = dataclasses.fields(LlamaConfig)
    config = LlamaConfig(*(_checked(values, field.name, field.type) for field in fields))
    if heads % config.num_key_value_heads:
        raise CheckpointError(
            "config.json: num_attention_heads must be a multiple of num_key_value_heads, "
            f"got {heads} and {config.num_key_value_heads}."
        )
    return config


def _checked(values: dict[str, Any], key: str, kind: Any) -> Any:
    if key not in values:
        raise CheckpointError(f"config.json: {key} is missing.")
    value = values[key]
    fits = type(value) is kind or (kind is float and type(value) is int)
    if not fits or (kind is not bool and not value > 0):
        expected = "true or false" if kind is bool else f"a positive {kind.__name__}"
        raise CheckpointError(f"config.json: {key} must be {expected}, got {json.dumps(value)}.")
    return kind(value)


def _model(config: LlamaConfig, tensors: dict[str, np.ndarray], dtype: DTypeLike) -> Llama:
    model = nnx.eval_shape(lambda: Llama(config, dtype, nnx.Rngs(0)))
    for (*modules, role), parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        path = ".".join(_STORED_NAMES.get(module, str(module)) for module in modules)
        name = f"{path}.weight" if path == "lm_head" else f"model.{path}.weight"
        if name not in tensors:
            raise CheckpointError(f"the weights lack {name}, which config.json calls for.")
        tensor = tensors.pop(name)

        # A stored kernel is (outputs, inputs), with its heads and their features in one axis.
        shape = expected = parameter.shape
        if role == "kernel":
            input_axes = 2 if modules[-1] == "out" else 1
            expected = math.prod(shape[input_axes:]), math.prod(shape[:input_axes])
        if tensor.shape != expected:
            raise CheckpointError(f"{name} must have shape {expected}, got {tensor.shape}.")
        tensor = tensor.T.reshape(shape) if role == "kernel" else tensor
        parameter.set_value(jnp.asarray(tensor.astype(dtype)))

    # Older checkpoints store the rotary frequencies, which follow from the config.
    if unused := [name for name in tensors if not name.endswith("rotary_emb.inv_freq")]:
        raise CheckpointError(f"the weights hold {min(unused)}, which config.json has no use for.")
    return model


def _read_tensors(folder: Path) -> dict[str, np.ndarray]:
    whole, shards = folder / "model.safetensors", sorted(folder.glob("model-*.safetensors"))
    tensors = {}
    for path in shards if shards and not whole.exists() else [_existing(whole)]:
        try:
            tensors |= safetensors.numpy.load_file(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"{path}: {error}") from None
    return tensors


def _read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    _existing(path)
    try:
        table = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path}: {error}") from None
    if not isinstance(table, dict):
        raise CheckpointError(f"{path} must hold a JSON object, got a {type(table).__name__}.")
    return table


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing.")
    return path
