"""Building blocks for a part of your own, as `model.mlp` or `model.mixer`. Importing this imports JAX.

`config` is `context.config.model`, as a part's `create` gets it.
"""

from easylaunch.models.attention import attend_for
from easylaunch.models.delta_net import GatedDeltaNet
from easylaunch.models.experts import MixtureOfExperts
from easylaunch.models.experts_choice import experts_kernel
from easylaunch.models.language import CacheSpec
from easylaunch.models.layers import LayerNorm, Linear, RMSNorm, dropout, features, fold, linear, norm_of
from easylaunch.models.mixers import Attention, LatentAttention
from easylaunch.models.mlp import MLP
from easylaunch.models.reports import Buffer, add_loss, report
from easylaunch.models.rope import rotate
from easylaunch.models.tokens import Tokens

__all__ = [
    "MLP", "Attention", "Buffer", "CacheSpec", "GatedDeltaNet", "LatentAttention", "LayerNorm", "Linear",
    "MixtureOfExperts", "RMSNorm", "Tokens", "add_loss", "attend_for", "dropout", "experts_kernel", "features", "fold",
    "linear", "norm_of", "report", "rotate",
]  # fmt: skip
