"""The `model.*` keys of a user's network."""

from dataclasses import field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from sweeps.core.blueprints import Blueprint, format_shape_placeholder
from sweeps.core.settings import Count, Rate, settings

DEFAULT_OPTIMIZER = Blueprint("torch.optim.AdamW", {"lr": 0.001})
LINEAR_LAYER = Blueprint(
    "torch.nn.Linear", {"_args_": [format_shape_placeholder(name) for name in ("feature_count", "output_count")]}
)
_MANAGED_TRAINER_KEYS = {
    "max_epochs": "use model.epochs",
    "callbacks": "use model.callbacks",
    "logger": "curves go to MLflow",
    "barebones": "curves and checkpoints need callbacks",
    "fast_dev_run": "use model.epochs=1",
    **dict.fromkeys(("accelerator", "devices", "strategy", "num_nodes", "plugins"), "use device= and executor="),
}


def _check_blueprint(value: Any) -> Any:
    if not isinstance(value, Blueprint):
        raise ValueError("name its class under _target_")
    return value


def _list_callbacks(value: Any) -> Any:
    if isinstance(value, Blueprint):
        return [value]
    return list(filter(None, value.values())) if isinstance(value, dict) else value or ()


def _check_trainer_keys(options: dict[str, Any]) -> dict[str, Any]:
    for key in options.keys() & _MANAGED_TRAINER_KEYS.keys():
        raise ValueError(f"sweeps sets {key} itself; {_MANAGED_TRAINER_KEYS[key]}")
    return options


type ObjectConfig = Annotated[Any, AfterValidator(_check_blueprint)]


@settings
class ModuleSettings:
    input_type: Literal["vector", "volume"] = "vector"
    module: Annotated[ObjectConfig, BeforeValidator(lambda value: value or LINEAR_LAYER)] = field(
        default_factory=lambda: LINEAR_LAYER
    )
    optimizer: ObjectConfig = field(default_factory=lambda: DEFAULT_OPTIMIZER)
    scheduler: ObjectConfig | None = None
    callbacks: Annotated[tuple[ObjectConfig, ...], BeforeValidator(_list_callbacks)] = ()
    trainer: Annotated[dict[str, Any], AfterValidator(_check_trainer_keys)] = field(default_factory=dict)
    batch_size: Annotated[int, Field(ge=1, le=100_000)] = 32
    epochs: Count = 100
    patience: Count | None = 20
    validation: Rate = 0.1
    batch_folds: bool = True

    takes_blueprints: ClassVar[bool] = True
