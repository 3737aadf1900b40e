"""The private names of torch that sampling from a Dirichlet distribution uses."""

import torch

DirichletFunction, dirichlet_grad = torch.distributions.dirichlet._Dirichlet, torch._dirichlet_grad
