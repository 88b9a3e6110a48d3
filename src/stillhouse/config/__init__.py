"""The settings of a run. Nothing here imports torch, so a wrong recipe is refused at once."""
