"""How a framework spells what a finding mentions, so that each rule is written once."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    package: str
    clamp: str
    clamp_min: str
    floor: str  # A call that clamps from below; `{}` is the bound.
    has_gradient: str  # A condition; `{}` is the tensor.
    to_float32: str
    autocast: str
    log_sigmoid: str
    log_softmax: str  # A call; the two `{}` are the scores and the dimension.
    biased_variance: str
    initialiser: str
    uninitialised: str  # The ways to get memory that nothing has written.
    statistics: tuple[str, ...]  # Parts of the names of BatchNorm's running statistics.
    loading_write: str  # The operation by which a checkpoint reaches a parameter.
    load_state: str
    look_closer: str  # Advice for a fault that no replay showed; `{}` is the step before it.
    eps: str
    zero_grad: str
    new_tensor: str
    gradient_flag: str
    freeze: str
    unfreeze: str
    add_parameters: str
    register_layers: str
    set_rate: str
    step_per_update: str  # How a training library is told to step a schedule at each update.
    cosine_schedule: str
    plateau_schedule: str
    permute: str  # A method; `{}` is the order of the axes.
    soft_labels: str  # How a loss is given a probability for each class.
    size: str  # Of a tensor; `{}` is the axis.
    cast: str  # A method; `{}` is the type.
    short_casts: tuple[tuple[str, str], ...] = ()

    def conversion(self, dtype: str) -> str:
        short = dict(self.short_casts).get(dtype)
        return f".{short}()" if short else self.cast.format(dtype)

    def at_least(self, bound: str) -> str:
        return self.floor.format(bound)

    def error_clipping(self, variable: str, threshold: float) -> tuple[str, str]:
        clamped = f"grad.{self.clamp}(-{threshold:g}, {threshold:g})"
        return (
            f"if {self.has_gradient.format(variable)}:",
            f"    {variable}.register_hook(lambda grad: {clamped})",
        )


TORCH = Dialect(
    name="PyTorch",
    package="torch",
    clamp="clamp",
    clamp_min="clamp_min",
    floor="clamp_min({})",
    has_gradient="{}.requires_grad",
    to_float32=".float()",
    autocast="autocast",
    log_sigmoid="logsigmoid",
    log_softmax="{}.log_softmax({})",
    biased_variance="correction=0",
    initialiser="nn.init.normal_",
    uninitialised="`torch.empty` and `torch.Tensor(n)`",
    statistics=(".running_",),
    loading_write="copy_",
    load_state="load_state_dict",
    look_closer="Run again with `--deep-from {}`, which checks each operation as it runs.",
    eps="eps",
    zero_grad="zero_grad",
    new_tensor="torch.tensor",
    gradient_flag="requires_grad",
    freeze="requires_grad_(False)",
    unfreeze="requires_grad_(True)",
    add_parameters="Add them with `optimizer.add_param_group`",
    register_layers="`nn.ModuleList` or `nn.ModuleDict`, and tensors in `nn.Parameter`",
    set_rate='Set `group["lr"]` for each group in `optimizer.param_groups`.',
    step_per_update='in Lightning, set `"interval": "step"`',
    cosine_schedule="CosineAnnealingLR",
    plateau_schedule="ReduceLROnPlateau",
    permute=".permute({})",
    soft_labels="use `cross_entropy`, with a float target",
    size="size({})",
    cast=".to(torch.{})",
    short_casts=(
        *(("float16", "half"), ("bfloat16", "bfloat16"), ("float32", "float")),
        *(("float64", "double"), ("int64", "long"), ("bool", "bool")),
    ),
)

PADDLE = Dialect(
    name="Paddle",
    package="paddle",
    clamp="clip",
    clamp_min="clip",
    floor="clip(min={})",
    has_gradient="not {}.stop_gradient",
    to_float32='.astype("float32")',
    autocast="auto_cast",
    log_sigmoid="log_sigmoid",
    log_softmax="paddle.nn.functional.log_softmax({}, {})",
    biased_variance="unbiased=False",
    initialiser="nn.initializer.Normal",
    uninitialised="`paddle.empty` and `paddle.empty_like`",
    statistics=("._mean", "._variance"),
    loading_write="set_state_dict",
    load_state="set_state_dict",
    look_closer=(
        'From step {} on, call `paddle.set_flags({{"FLAGS_check_nan_inf": True}})`, which raises '
        "at the first kernel that gives a non-finite value, be it a harmless mask."
    ),
    eps="epsilon",
    zero_grad="clear_grad",
    new_tensor="paddle.to_tensor",
    gradient_flag="stop_gradient",
    freeze="stop_gradient = True",
    unfreeze="stop_gradient = False",
    add_parameters="Build the optimizer again",
    register_layers="`nn.LayerList` or `nn.LayerDict`, and make tensors with `create_parameter`",
    set_rate=(
        "Change the rate with `optimizer.set_lr(...)`. A group has its own only if it is built "
        "with the key `learning_rate`, which multiplies the optimizer's rate."
    ),
    step_per_update="in `Model.fit`, give the `LRScheduler` callback `by_step=True`",
    cosine_schedule="CosineAnnealingDecay",
    plateau_schedule="ReduceOnPlateau",
    permute=".transpose([{}])",
    soft_labels="use `cross_entropy` with `soft_label=True`",
    size="shape[{}]",
    cast='.astype("{}")',
)
