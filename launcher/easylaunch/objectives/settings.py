"""The settings of the built-in objectives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from easylaunch.config.fields import Bounds, Execution, Role, Settings, Tunable
from easylaunch.config.functions import Functions
from easylaunch.config.units import Count, Natural, NonNegative, Positive, Share, ShareBelowOne
from easylaunch.models.settings.network import ModelName, Quantization
from easylaunch.objectives.built_in_rewards import checked_reward, model_named

if TYPE_CHECKING:
    from easylaunch.context import Context

MOST_REPLIES = 256
"""The limit for objective.concurrent_replies auto."""


@dataclass(frozen=True, kw_only=True)
class NextToken(Settings):
    """Cross-entropy of each next token."""

    z_loss: NonNegative = 0.0
    """Weight of the z-loss, the squared log of the softmax's denominator. It is logged separately from the loss."""

    def create(self, context: "Context") -> Any:
        from easylaunch.objectives.next_token import next_token

        data = context.config.data  # A custom data class may use token ids of its own.
        size = context.vocab_size if hasattr(data, "tokenizer") else 0
        return partial(next_token, z_loss=self.z_loss, sparse=getattr(data, "sparse", False), vocab_size=size)


@dataclass(frozen=True, kw_only=True)
class DPO(Settings):
    """Direct preference optimization, with the starting weights as the reference. Neither model uses dropout."""

    beta: Positive = 0.1
    """Strength of the KL penalty. A higher value keeps the model closer to the reference."""
    loss_type: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """sigmoid: DPO's loss. ipo: IPO's squared loss. hinge: SLiC's. All use an answer's summed log-probability."""
    label_smoothing: Annotated[float, Bounds(at_least=0, below=0.5)] = 0.0
    """For sigmoid: the fraction of the preference labels that are assumed to be wrong."""
    reference: Execution[Literal["cached", "live"]] = "cached"
    """cached: score all the data before step 1. live: score each batch with a frozen copy of the trainable weights."""

    def problems(self) -> Iterator[str]:
        if self.label_smoothing and self.loss_type != "sigmoid":
            yield f"label_smoothing is for loss_type sigmoid, not {self.loss_type}. Set it to 0."

    def create(self, context: "Context") -> Any:
        from easylaunch.objectives.preference import DirectPreference

        return DirectPreference(self)


@dataclass(frozen=True, kw_only=True)
class ORPO(Settings):
    """Cross-entropy of the chosen answer, plus a penalty on its odds against the rejected one."""

    beta: NonNegative = 0.1
    """Weight of the odds-ratio penalty."""

    def create(self, context: "Context") -> Any:
        from easylaunch.objectives.preference import odds_ratio

        return partial(odds_ratio, beta=self.beta)


@dataclass(frozen=True, kw_only=True)
class KTO(Settings):
    """Kahneman-Tversky optimization, on answers labelled good or bad. The starting weights are the reference."""

    beta: Positive = 0.1
    """A higher value keeps the model closer to the reference."""
    desirable_weight: Positive = 1.0
    """Weight of a good answer's loss."""
    undesirable_weight: Positive = 1.0
    """Weight of a bad answer's loss."""
    reference: Execution[Literal["cached", "live"]] = "cached"
    """cached: score all the data before step 1. live: score each batch with a frozen copy of the trainable weights."""

    def create(self, context: "Context") -> Any:
        from easylaunch.objectives.kto import KahnemanTversky

        return KahnemanTversky(self)


@dataclass(frozen=True, kw_only=True)
class Reward(Settings):
    """Trains a reward model on pairs, with the Bradley-Terry loss. A score head replaces the LM head."""

    scores_texts: ClassVar = True

    center_rewards_coefficient: NonNegative = 0.0
    """Weight of the squared sum of a pair's two scores, which keeps the scores near zero."""

    def create(self, context: "Context") -> Any:
        from easylaunch.objectives.scores import bradley_terry

        return partial(bradley_terry, centering=self.center_rewards_coefficient)


@dataclass(frozen=True, kw_only=True)
class Classify(Settings):
    """Cross-entropy of each text's class. A score head replaces the LM head."""

    scores_texts: ClassVar = True

    def create(self, context: "Context") -> Any:
        from easylaunch.objectives.scores import classification

        return classification


@dataclass(frozen=True, kw_only=True)
class OnPolicy(Settings):
    """The keys of an objective that, on data of prompts, trains on the model's own replies."""

    num_generations: Count = 1
    """Replies to each prompt. train.batch_size counts the prompts."""
    num_generations_eval: Execution[Count | None] = None
    """Replies to each held-out prompt. By default, num_generations."""
    num_iterations: Tunable[Count] = 1
    """Updates that a step makes with its replies."""
    temperature: Tunable[Positive] = 1.0
    """Divides the logits, in sampling and in the loss."""
    top_k: Tunable[Natural] = 0
    """Sample from this many of the likeliest tokens. 0 is all."""
    top_p: Tunable[Share] = 1.0
    """Sample from the fewest tokens whose probabilities add up to this."""
    min_p: Tunable[Share] = 0.0
    """Leave out tokens less likely than this share of the likeliest."""
    concurrent_replies: Execution[Count | Literal["auto"]] = "auto"
    """The most replies that each replica generates at once, which sizes its cache. auto: as many as fit, up to 256."""
    log_replies_every: Execution[Count | None] = 20
    """Steps between the sample replies in the log."""

    @property
    def largest_group(self) -> int:
        return max(self.num_generations, self.num_generations_eval or 0)

    def problems(self) -> Iterator[str]:
        if isinstance(self.concurrent_replies, int) and self.concurrent_replies < self.largest_group:
            yield f"concurrent_replies must hold the {self.largest_group} replies to one prompt. Raise it."


@dataclass(frozen=True, kw_only=True)
class GRPO(OnPolicy):
    """Group relative policy optimization: of its replies to a prompt, the model learns from the better rewarded."""

    update_keys: ClassVar = (
        "num_iterations", "loss_type", "scale_rewards", "importance_sampling_level", "epsilon", "epsilon_high",
        "mask_truncated_completions", "beta",
    )  # fmt: skip
    """The keys that shape the update, and leave the held-out reward as it is."""

    rewards: Tunable[Annotated[tuple[str | Callable[..., Any], ...], Functions("reward", checked_reward)]] = ()
    """Each is file.py:function, exact_match, final_number, pattern=REGEX, length=TOKENS or model=NAME."""
    reward_weights: Tunable[tuple[float, ...]] = ()
    """A weight for each reward. By default, all 1."""
    reward_quantization: Quantization = None
    """Quantize the reward models as they load."""
    num_generations: Annotated[int, Bounds(at_least=2)] = 8
    """Replies to each prompt. train.batch_size counts the prompts."""
    loss_type: Tunable[Literal["dapo", "grpo", "dr_grpo"]] = "dapo"
    """The mean over all tokens; over each reply, then the replies; or the sum over the most tokens possible."""
    scale_rewards: Tunable[Literal["group", "batch", "none"]] = "group"
    """Divide the advantages by the standard deviation of the rewards in each group, in the batch, or not at all."""
    importance_sampling_level: Tunable[Literal["token", "sequence"]] = "token"
    """One probability ratio for each token, or their geometric mean for each reply, as in GSPO."""
    epsilon: Tunable[Share] = 0.2
    """A ratio is clipped at 1 − epsilon, and at 1 + epsilon_high."""
    epsilon_high: Tunable[NonNegative | None] = None
    """By default, epsilon."""
    mask_truncated_completions: Tunable[bool] = False
    """Do not train on replies that reach data.max_completion_length. Their rewards still count in their group."""
    beta: Tunable[NonNegative] = 0.0
    """Weight of the KL divergence from the starting weights. With 0, there is no reference model."""

    @property
    def reward_models(self) -> list[str]:
        return [name for name in map(model_named, self.rewards) if name]

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            yield f"reward_weights has {len(self.reward_weights)} for {len(self.rewards)} rewards. Give one for each."

    def other_models(self) -> dict[str, tuple[str, str | None]]:
        """The name and the revision of each model that the objective runs beside the trained one, by key."""
        return {f"objective.rewards ({name})": (name, None) for name in self.reward_models}

    def create(self, context: "Context") -> Any:
        from easylaunch.generation.scoring import reward_model
        from easylaunch.objectives.grpo import group_relative
        from easylaunch.objectives.rewards import Rewards

        quantization = self.reward_quantization
        models = {
            name: reward_model(context, key, name, quantization) for key, (name, _) in self.other_models().items()
        }
        # Each source of a mix has its own columns, and a batch may hold rows of only one.
        on_missing = context.log.once if len(context.config.data_sources) > 1 else None
        rewards = Rewards(self.rewards, self.reward_weights, models, context.hosts, on_missing=on_missing)
        return group_relative(self, rewards)


@dataclass(frozen=True, kw_only=True)
class Distill(OnPolicy):
    """Matches a teacher's next-token distribution: on the data's text or, given prompts, on the model's own replies."""

    teacher: Annotated[ModelName | None, Role.LOCATION] = None
    """A hub model, a folder, a PEFT adapter or a run. It needs the same vocabulary."""
    teacher_revision: Annotated[str | None, Role.LOCATION] = None
    """The branch or commit of a teacher on the hub."""
    teacher_quantization: Quantization = None
    """Quantize the teacher as it loads."""
    divergence: Literal["auto", "forward_kl", "reverse_kl", "jsd"] = "auto"
    """forward_kl is KL(teacher ‖ student). auto: that on the data's text, and reverse_kl on the model's replies."""
    beta: Annotated[float, Bounds(above=0, below=1)] = 0.5
    """For jsd: the teacher's share of the mixture."""
    lm_weight: Tunable[Share] = 0.0
    """The share of the loss that is the ordinary cross-entropy of the data's text."""
    num_iterations: int = field(init=False, default=1)

    def other_models(self) -> dict[str, tuple[str, str | None]]:
        return {"objective.teacher": (self.teacher, self.teacher_revision)} if self.teacher else {}

    def create(self, context: "Context") -> Any:
        from easylaunch.build.frozen_model import teacher_for
        from easylaunch.objectives.distillation import Distillation

        config = context.config
        is_on_policy = bool(config.replies_per_prompt)
        betas = {"auto": float(is_on_policy), "forward_kl": 0.0, "reverse_kl": 1.0, "jsd": self.beta}
        sparse = getattr(config.data, "sparse", False)
        return Distillation(self, teacher_for(context, self), betas[self.divergence], sparse)


@dataclass(frozen=True, kw_only=True)
class Flow(Settings):
    """Flow matching: the squared error of the velocity from noise to the image."""

    text_dropout: ShareBelowOne = 0.1
    """Fraction of the rows that train without their text, as classifier-free guidance needs."""
    source_dropout: ShareBelowOne = 0.05
    """Fraction of the rows that train without their source image."""
    time_mean: float = -0.8
    """Mean of the timestep's logit, which is normally distributed. A lower value trains more on noisier images."""

    def create(self, context: "Context") -> Any:
        from easylaunch.objectives.flow import flow_matching

        return partial(flow_matching, settings=self)
