"""Trains a small DLRM on made-up clicks, with merged embedding tables that update themselves."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import intel_ext
from intel_ext.nn.functional import interaction

TABLES, ROWS, WIDTH, DENSE = 8, 50, 16, 13


class Dlrm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        bags = [nn.EmbeddingBag(ROWS, WIDTH, mode="sum") for _ in range(TABLES)]
        for bag in bags:
            nn.init.normal_(bag.weight, std=0.1)
        self.tables = intel_ext.nn.MergedEmbeddingBag(bags, lr=5.0)
        self.bottom = nn.Sequential(nn.Linear(DENSE, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        pairs = TABLES * (TABLES + 1) // 2
        self.top = nn.Sequential(nn.Linear(WIDTH + pairs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense: Tensor, indices: Tensor) -> Tensor:
        return self.top(interaction(self.bottom(dense), *self.tables(indices.unbind()))).squeeze(1)


torch.manual_seed(0)
model, appeal = Dlrm(), torch.randn(ROWS)
dense_parameters = [*model.bottom.parameters(), *model.top.parameters()]
model, optimizer = intel_ext.optimize(model, torch.optim.SGD(dense_parameters, 0.1, momentum=0.9))

for step in range(301):
    dense, indices = torch.randn(256, DENSE), torch.randint(ROWS, (TABLES, 256, 2))
    clicks = (appeal[indices[0]].sum(1) + dense[:, 0] > 0).float()
    optimizer.zero_grad()
    loss = F.binary_cross_entropy_with_logits(model(dense, indices), clicks)
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step:3}: loss {loss.item():.3f}")
