"""Attention and loss kernels in plain JAX. They know nothing of easylaunch or of device meshes."""

from easylaunch_kernels.backends import attention
from easylaunch_kernels.loss import CrossEntropy, cross_entropy, token_log_probs

__all__ = ["CrossEntropy", "attention", "cross_entropy", "token_log_probs"]
