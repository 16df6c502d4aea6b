"""Train models on JAX from one config. Importing this imports no JAX, and changes no setting."""

import importlib
from typing import TYPE_CHECKING, Any

from easylaunch.config.fields import Execution, Fixed, Settings, Tunable, replace
from easylaunch.context import Context
from easylaunch.data.mix_settings import ChatSource, Mix, PreferenceSource, TextSource
from easylaunch.data.settings import Chat, ImagePairs, Preference, Synthetic, Text
from easylaunch.errors import ConfigError, DataError, Error, RunError, StorageError, TrainingError, UsageError
from easylaunch.jobs.settings import SSH, Kubernetes, Local, Slurm, TpuVm
from easylaunch.loading import load_config
from easylaunch.models.settings import RWKV, ImageTransformer, Lora, Mamba, RopeScaling, Transformer, VisionLanguage
from easylaunch.objectives.settings import DPO, ORPO, Flow, NextToken
from easylaunch.optim.optimizers import SGD, Adafactor, AdamW, Lion, Muon, Optimizer
from easylaunch.optim.schedulers import Constant, Cosine, Linear, Scheduler, Sqrt
from easylaunch.parallel.settings import Distributed, Mesh
from easylaunch.reporting.settings import Logging, Wandb
from easylaunch.schema import Config
from easylaunch.training.settings import EMA, Checkpoint, EarlyStopping, Eval, Samples, Train

if TYPE_CHECKING:
    from easylaunch.data.rows import Data
    from easylaunch.generation.model import Model
    from easylaunch.generation.opening import load
    from easylaunch.generation.painting import ImageModel
    from easylaunch.generation.text import Reply
    from easylaunch.hub.exporting import export
    from easylaunch.launch import Result, resume, train
    from easylaunch.scoring import evaluate
    from easylaunch.training.run import Run
    from easylaunch.training.state import State

# `--help` and a config error need none of these.
_ON_DEMAND = {
    "Data": "data.rows",
    "Model": "generation.model",
    "ImageModel": "generation.painting",
    "Reply": "generation.text",
    "Result": "launch",
    "Run": "training.run",
    "State": "training.state",
    "evaluate": "scoring",
    "export": "hub.exporting",
    "load": "generation.opening",
    "resume": "launch",
    "train": "launch",
}

__all__ = [
    "DPO",
    "EMA",
    "ORPO",
    "RWKV",
    "SGD",
    "SSH",
    "Adafactor",
    "AdamW",
    "Chat",
    "ChatSource",
    "Checkpoint",
    "Config",
    "ConfigError",
    "Constant",
    "Context",
    "Cosine",
    "Data",
    "DataError",
    "Distributed",
    "EarlyStopping",
    "Error",
    "Eval",
    "Execution",
    "Fixed",
    "Flow",
    "ImageModel",
    "ImagePairs",
    "ImageTransformer",
    "Kubernetes",
    "Linear",
    "Lion",
    "Local",
    "Logging",
    "Lora",
    "Mamba",
    "Mesh",
    "Mix",
    "Model",
    "Muon",
    "NextToken",
    "Optimizer",
    "Preference",
    "PreferenceSource",
    "Reply",
    "Result",
    "RopeScaling",
    "Run",
    "RunError",
    "Samples",
    "Scheduler",
    "Settings",
    "Slurm",
    "Sqrt",
    "State",
    "StorageError",
    "Synthetic",
    "Text",
    "TextSource",
    "TpuVm",
    "Train",
    "TrainingError",
    "Transformer",
    "Tunable",
    "UsageError",
    "VisionLanguage",
    "Wandb",
    "evaluate",
    "export",
    "load",
    "load_config",
    "replace",
    "resume",
    "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'easylaunch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"easylaunch.{_ON_DEMAND[name]}"), name)
