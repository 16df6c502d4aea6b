"""The table of commands."""

from easylaunch.cli.cancel import Cancel
from easylaunch.cli.completion import Completion
from easylaunch.cli.config import ShowConfig
from easylaunch.cli.data import Prepare, Preview, TrainTokenizer
from easylaunch.cli.doctor import Doctor
from easylaunch.cli.eval import Evaluate
from easylaunch.cli.export import Export
from easylaunch.cli.generate import Generate
from easylaunch.cli.init import Init
from easylaunch.cli.logs import Logs
from easylaunch.cli.plan import Plan
from easylaunch.cli.report import Report
from easylaunch.cli.resume import Resume
from easylaunch.cli.serve import Serve
from easylaunch.cli.status import Status
from easylaunch.cli.submit import Submit
from easylaunch.cli.task import Task
from easylaunch.cli.train import Train

COMMANDS: dict[str, type] = {
    "train": Train,
    "resume": Resume,
    "eval": Evaluate,
    "export": Export,
    "generate": Generate,
    "serve": Serve,
    "config": ShowConfig,
    "init": Init,
    "data prepare": Prepare,
    "data preview": Preview,
    "data tokenizer": TrainTokenizer,
    "plan": Plan,
    "doctor": Doctor,
    "submit": Submit,
    "status": Status,
    "logs": Logs,
    "cancel": Cancel,
    "task": Task,
    "report": Report,
    "completion": Completion,
}
