"""Attention, loss, scan and grouped matmul kernels for JAX. They do not depend on easylaunch."""

from easylaunch_kernels.backends import register_backend
from easylaunch_kernels.delta import gated_delta_rule
from easylaunch_kernels.dispatch import attention
from easylaunch_kernels.grouped import grouped_matmul
from easylaunch_kernels.loss import CrossEntropy, cross_entropy, token_log_probs
from easylaunch_kernels.scans import selective_scan, wkv_scan
from easylaunch_kernels.scores import Scoring, Tuning

__all__ = [
    "CrossEntropy",
    "Scoring",
    "Tuning",
    "attention",
    "cross_entropy",
    "gated_delta_rule",
    "grouped_matmul",
    "register_backend",
    "selective_scan",
    "token_log_probs",
    "wkv_scan",
]
