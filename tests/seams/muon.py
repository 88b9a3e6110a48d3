"""An optimizer from outside the package. Once this file is imported, `optim.name=muon` selects it."""

import torch

from stillhouse.engines.optimizers import optimizer


@optimizer("muon")
class MuonWithAdam(torch.optim.Optimizer):
    """Muon for the matrices, and AdamW for the rest."""

    def __init__(self, groups, settings):
        matrices, rest = groups
        self.parts = [torch.optim.Muon([matrices]), torch.optim.AdamW([rest], betas=settings.betas)]
        super().__init__(groups, {})
        for part in self.parts:
            part.state = self.state

    def step(self):
        for part in self.parts:
            part.step()
