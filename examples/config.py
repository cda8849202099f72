"""What a training config holds."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from configs import NO_OTHER_KEYS, Count, Flag, Integer, Positive, require


@dataclass(frozen=True, config=NO_OTHER_KEYS)
class ModelConfig:
    layers: Count
    width: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    window: Count
    dtype: Literal["bfloat16", "float32"] | None = None  # By default, bfloat16 on an accelerator.

    def __post_init__(self) -> None:
        require(
            self.heads % self.kv_heads == 0,
            f"heads must be a multiple of kv_heads, got {self.heads} and {self.kv_heads}.",
        )


@dataclass(frozen=True, config=NO_OTHER_KEYS)
class TrainingConfig:
    row_length: Annotated[Integer, Field(ge=2)]
    rows_per_batch: Count
    steps: Count
    learning_rate: Positive
    report_every: Count = 10
    seed: Annotated[Integer, Field(ge=0)] = 0


@dataclass(frozen=True, config=NO_OTHER_KEYS)
class MeshConfig:
    """Over how many devices to split the rows of a batch, their tokens and the heads."""

    rows: Count = 1
    tokens: Count = 1
    heads: Count = 1
    balance: Flag = False  # Whether to reorder the tokens, so that all shards have equal work.

    @property
    def balanced_shards(self) -> int:
        return self.tokens if self.balance else 1


@dataclass(frozen=True, config=NO_OTHER_KEYS)
class Config:
    model: ModelConfig
    training: TrainingConfig
    mesh: MeshConfig = MeshConfig()

    def __post_init__(self) -> None:
        for axis, name, size in (
            ("rows", "training.rows_per_batch", self.training.rows_per_batch),
            ("tokens", "training.row_length", self.training.row_length),
            ("heads", "model.heads", self.model.heads),
        ):
            shards = getattr(self.mesh, axis)
            require(size % shards == 0, f"mesh.{axis} must divide {name} ({size}), got {shards}.")
