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
class Config:
    model: ModelConfig
    training: TrainingConfig
