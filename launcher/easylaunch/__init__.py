"""Train models on JAX from one config. Importing this imports no JAX, and changes no setting."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from easylaunch.api.evaluation import evaluate
    from easylaunch.api.exporting import export
    from easylaunch.api.inspection import read_metrics, read_weights
    from easylaunch.api.loading import load
    from easylaunch.api.training import Result, resume, train
    from easylaunch.build.state import State
    from easylaunch.checkpoint.settings import Checkpoint
    from easylaunch.config.fields import Execution, Fixed, Settings, Tunable, replace
    from easylaunch.context import Context
    from easylaunch.data.mixture.settings import (
        ChatSource,
        LabelledSource,
        Mix,
        PreferenceSource,
        PromptsSource,
        TextSource,
        UnpairedSource,
    )
    from easylaunch.data.rows import Data
    from easylaunch.data.settings import Chat, ImagePairs, Labelled, Preference, Prompts, Synthetic, Text, Unpaired
    from easylaunch.distributed.settings import Distributed
    from easylaunch.errors import ConfigError, DataError, Error, RunError, StorageError, TrainingError, UsageError
    from easylaunch.generation.image_sampler import ImageModel
    from easylaunch.generation.model import Model
    from easylaunch.generation.scoring import Scorer
    from easylaunch.generation.text import Reply
    from easylaunch.models.registry import register_family
    from easylaunch.models.settings import RWKV, ImageTransformer, Lora, Mamba, RopeScaling, Transformer, VisionLanguage
    from easylaunch.objectives.settings import (
        DPO,
        GRPO,
        KTO,
        ORPO,
        Classify,
        Distill,
        Flow,
        NextToken,
        OnPolicy,
        Reward,
    )
    from easylaunch.optim.optimizers import SGD, Adafactor, AdamW, Group, Lion, Muon, Optimizer
    from easylaunch.optim.schedulers import WSD, Constant, Cosine, Linear, Scheduler, Sqrt
    from easylaunch.parallel.settings import Mesh
    from easylaunch.reporting.settings import Logging, Wandb
    from easylaunch.schema.config import Config
    from easylaunch.schema.evaluation import Eval
    from easylaunch.schema.loading import load_config
    from easylaunch.schema.submit import SSH, Kubernetes, Local, Slurm, TpuVm
    from easylaunch.schema.training import EMA, EarlyStopping, Samples, Train
    from easylaunch.training.run import Run

# A name's module is imported on first use, so that the command and a job's watcher start quickly.
_NAMES = {
    "api.evaluation": "evaluate",
    "api.exporting": "export",
    "api.inspection": "read_metrics read_weights",
    "api.loading": "load",
    "api.training": "Result resume train",
    "build.state": "State",
    "checkpoint.settings": "Checkpoint",
    "config.fields": "Execution Fixed Settings Tunable replace",
    "context": "Context",
    "data.mixture.settings": "ChatSource LabelledSource Mix PreferenceSource PromptsSource TextSource UnpairedSource",
    "data.rows": "Data",
    "data.settings": "Chat ImagePairs Labelled Preference Prompts Synthetic Text Unpaired",
    "distributed.settings": "Distributed",
    "errors": "ConfigError DataError Error RunError StorageError TrainingError UsageError",
    "generation.image_sampler": "ImageModel",
    "generation.model": "Model",
    "generation.scoring": "Scorer",
    "generation.text": "Reply",
    "models.registry": "register_family",
    "models.settings": "RWKV ImageTransformer Lora Mamba RopeScaling Transformer VisionLanguage",
    "objectives.settings": "DPO GRPO KTO ORPO Classify Distill Flow NextToken OnPolicy Reward",
    "optim.optimizers": "SGD Adafactor AdamW Group Lion Muon Optimizer",
    "optim.schedulers": "WSD Constant Cosine Linear Scheduler Sqrt",
    "parallel.settings": "Mesh",
    "reporting.settings": "Logging Wandb",
    "schema.config": "Config",
    "schema.loading": "load_config",
    "schema.submit": "SSH Kubernetes Local Slurm TpuVm",
    "schema.evaluation": "Eval",
    "schema.training": "EMA EarlyStopping Samples Train",
    "training.run": "Run",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

__all__ = [
    "DPO",
    "EMA",
    "GRPO",
    "KTO",
    "ORPO",
    "RWKV",
    "SGD",
    "SSH",
    "WSD",
    "Adafactor",
    "AdamW",
    "Chat",
    "ChatSource",
    "Checkpoint",
    "Classify",
    "Config",
    "ConfigError",
    "Constant",
    "Context",
    "Cosine",
    "Data",
    "DataError",
    "Distill",
    "Distributed",
    "EarlyStopping",
    "Error",
    "Eval",
    "Execution",
    "Fixed",
    "Flow",
    "Group",
    "ImageModel",
    "ImagePairs",
    "ImageTransformer",
    "Kubernetes",
    "Labelled",
    "LabelledSource",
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
    "OnPolicy",
    "Optimizer",
    "Preference",
    "PreferenceSource",
    "Prompts",
    "PromptsSource",
    "Reply",
    "Result",
    "Reward",
    "RopeScaling",
    "Run",
    "RunError",
    "Samples",
    "Scheduler",
    "Scorer",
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
    "Unpaired",
    "UnpairedSource",
    "UsageError",
    "VisionLanguage",
    "Wandb",
    "evaluate",
    "export",
    "load",
    "load_config",
    "read_metrics",
    "read_weights",
    "register_family",
    "replace",
    "resume",
    "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'easylaunch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"easylaunch.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
