"""What a training config holds."""

from dataclasses import dataclass

from configs.reader import require, require_positive


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int

    def __post_init__(self) -> None:
        require_positive(self, "layers", "width", "heads", "kv_heads", "head_dim", "window")
        require(
            self.heads % self.kv_heads == 0,
            f"heads must be a multiple of kv_heads, got {self.heads} and {self.kv_heads}.",
        )


@dataclass(frozen=True)
class TrainingConfig:
    row_length: int
    rows_per_batch: int
    steps: int
    learning_rate: float
    report_every: int = 10
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive(self, "rows_per_batch", "steps", "learning_rate", "report_every")
        require(self.row_length >= 2, f"row_length must be at least 2, got {self.row_length}.")
        require(self.seed >= 0, f"seed must not be negative, got {self.seed}.")


@dataclass(frozen=True)
class MeshConfig:
    """Over how many devices to split the rows of a batch, their tokens and the heads."""

    rows: int = 1
    tokens: int = 1
    heads: int = 1
    balance: bool = False  # Whether to reorder the tokens, so that all shards have equal work.

    def __post_init__(self) -> None:
        require_positive(self, "rows", "tokens", "heads")

    @property
    def balanced_shards(self) -> int:
        return self.tokens if self.balance else 1


@dataclass(frozen=True)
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
