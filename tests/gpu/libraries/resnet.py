"""torchvision's ResNet-50 with SGD, and mixed precision on a GPU."""

import torch
import torchvision

device, rows, side = ("cuda", 128, 224) if torch.cuda.is_available() else ("cpu", 12, 128)
torch.manual_seed(0)
model = torchvision.models.resnet50().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
for _ in range(5):
    images = torch.randn(rows, 3, side, side, device=device)
    with torch.autocast(device, enabled=device == "cuda"):
        labels = torch.randint(1000, (rows,), device=device)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
