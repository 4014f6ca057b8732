"""Everything that decides the result of a training run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """The defaults are the GFC paper's recipe without augmentation."""

    dataset: str = "fashion-mnist"
    size: int = 32
    train_images: int | None = None
    augment: bool = False
    model: str = "narrow_resnet"
    model_options: tuple[str, ...] = ()
    small_stem: bool = False
    method: str = "gfc"
    options: tuple[str, ...] = ()
    epochs: int = 60
    batch_size: int = 128
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 1e-4
    bfloat16: bool = False
    seed: int = 0
