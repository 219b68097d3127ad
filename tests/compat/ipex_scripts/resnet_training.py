"""Trains ResNet-50 as a user of IPEX would, and saves a checkpoint for each dtype in a folder."""

import sys

import intel_extension_for_pytorch as ipex
import torch
import torchvision

for dtype in (torch.float32, torch.bfloat16):
    torch.manual_seed(0)
    model = torchvision.models.resnet50(num_classes=10, zero_init_residual=True)
    data, target = torch.randn(4, 3, 64, 64), torch.arange(4)
    criterion = torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    model.train()
    model, optimizer = ipex.optimize(model, optimizer=optimizer, dtype=dtype)

    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.cpu.amp.autocast(enabled=dtype == torch.bfloat16):
            loss = criterion(model(data), target)
            loss.backward()
        optimizer.step()
        losses.append(loss.item())

    checkpoint = {
        "model_state_dict": model.state_dict(),
        "optimizer_state_dict": optimizer.state_dict(),
        "losses": losses,
    }
    torch.save(checkpoint, f"{sys.argv[1]}/{dtype}.pth")
