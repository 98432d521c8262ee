import gc
from collections import OrderedDict

import pytest
import torch

from firstfault.frameworks.torch.base import private
from firstfault.frameworks.torch.base.operations import Ops, written_by_kernel
from firstfault.frameworks.torch.capsule.recording import Kernels, path_to
from firstfault.frameworks.torch.replay.sandbox import Sandbox

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("family", "member", "stranger"),
    [
        (Ops.LOSS, "binary_cross_entropy_with_logits", "nll_loss_forward"),
        (Ops.RANDOM, "normal_", "normalize"),
        (Ops.REARRANGING, "t", "tanh"),
        (Ops.SHAPE_ONLY, "new_zeros", "new_tensor"),
        (Ops.PICKS_CLASS, "gather", "mse_loss"),
    ],
)
def test_family_is_matched_against_the_whole_name(family, member, stranger):
    assert member in family
    assert stranger not in family


def test_memory_is_named_alike_by_its_views_and_for_as_long_as_it_lives():
    whole = torch.zeros(4)
    memory, view = private.memory_of(whole), whole[1:].detach()
    del whole
    gc.collect()
    assert private.memory_of(view) is memory

    del view
    assert memory() is None
    assert private.memory_of(torch.zeros(4)) != memory


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_writes_its_statistics_only_in_training(training):
    mean, variance = torch.zeros(2), torch.ones(2)
    args = (torch.ones(3, 2), None, None, mean, variance, training, 0.1, 1e-5)

    written = written_by_kernel(aten.native_batch_norm.default, args, {})

    assert [*map(id, written)] == ([id(mean), id(variance)] if training else [])


def run(kernels, operation, *args):
    node = kernels.begin(operation, args, {})
    kernels.add(node, [result := operation(*args)])
    return node, result


def test_path_goes_back_as_far_as_its_inputs_fit_and_holds_them_as_they_were():
    kernels = Kernels()
    first, total = run(kernels, aten.sum.default, torch.ones(100))
    run(kernels, aten.neg.default, total)
    second, _ = run(kernels, aten.sub_.Tensor, total, 100)
    last, _ = run(kernels, aten.log.default, total)

    assert path_to(last, room=400) == [first, second, last]
    assert path_to(last, room=399) == [second, last]
    assert second.operands[0].tensor.item() == 100


def test_sandbox_puts_a_modules_containers_back():
    module = torch.nn.Identity()
    module.seen, module.cache = [1], OrderedDict(a=1, b=2)

    with Sandbox() as sandbox:
        sandbox.protect_module(module)
        module.seen.append(2)
        module.cache.move_to_end("a")
        module.added = True

    assert (module.seen, [*module.cache.items()]) == ([1], [("a", 1), ("b", 2)])
    assert not hasattr(module, "added")
