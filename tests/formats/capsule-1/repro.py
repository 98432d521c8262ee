# With torch 2.13.0+cpu, this gives -inf.
import torch

x = torch.tensor([1.0], dtype=torch.float32).requires_grad_()
torch.acos(x).backward()
print(x.grad)
