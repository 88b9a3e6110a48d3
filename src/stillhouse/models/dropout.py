"""A model's own dropout, which families keep in `nn.Dropout` modules or as plain rates."""

from torch import nn


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each rate above 0, as its module and attribute."""
    found = []
    for part in model.modules():
        names = ["p"] if isinstance(part, nn.Dropout) else [name for name in vars(part) if "drop" in name]
        found += [(part, name) for name in names if isinstance(rate := getattr(part, name), float) and rate]
    return found


def turn_dropout_off(model: nn.Module) -> None:
    """The configuration keeps its rates, so the saved model has them too."""
    for part, name in dropout_rates(model):
        setattr(part, name, 0.0)
