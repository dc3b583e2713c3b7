"""`fuse`: code whose meaning a careless trace or rewrite would change."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import gpuconv
from tests.fuse_cases import Net, check_fused, overwritten_alias, residual_block
from tests.model_cases import Ops, assert_close, images


def overwritten_input(net, x):
    x += net.a(x)
    return x.relu()


def residual_changed_on_the_way(net, x):
    y = net.a(x)
    x.mul_(2)
    return y + x


def activation_as_a_statement(net, x):
    y = net.a(x)
    net.relu(y)
    return net.norm(y)


def shape_before_the_pool(net, x):
    y = net.a(x)
    return F.interpolate(F.max_pool2d(y, 2), y.shape[2:])


def assigned_slice(net, x):
    y = net.a(x)
    y[:, 0] = 1
    return net.norm(y)


def accumulator(net, x):
    total = net.scale * 0
    total += x[:1, :, :1, :1].sum(0)
    return net.a(x) * total


def type_check(net, x):
    y = net.a(x)
    return net.norm(y) if isinstance(y, torch.Tensor) else -y


def counter(net, x):
    net.calls = getattr(net, "calls", 0) + 1
    return net.a(x) * net.calls


def running_buffer(net, x):
    net.norm.running_mean.add_(1)
    return net.norm(net.a(x))


def autocast_block(net, x):
    with torch.autocast(net.a._parameters["weight"].device.type, torch.bfloat16):
        mixed = x.float() @ x.float().mT
    return net.a(x), mixed.element_size()


def caught_error(net, x):
    try:
        gain = int(x.shape[0])
    except TypeError:
        gain = 1
    return net.a(x) * gain


def counter_in_another_object(net, x):
    net.state.calls += 1
    return net.a(x) * net.state.calls


def constant_overwritten_by_a_layer(net, x):
    gain = net.scale - 5
    net.relu(gain)
    return net.a(x) * gain


def structural_match(net, x):
    match x:
        case torch.Tensor():
            return net.a(x)
    return net.b(x)


def absent_result(net, x):
    extra = net.nothing(x)
    return net.a(x) if extra is None else net.b(x)


class Nothing(nn.Module):
    def forward(self, x):
        return None if len(x) else x


class Doubled(nn.Conv2d):
    def __call__(self, x):
        return 2 * super().__call__(x)

    def forward(self, x):
        return super().forward(x) if len(x) else x


HAZARDS = {
    "an exact type": lambda n, x: n.a(x) if type(x) in (torch.Tensor,) else n.b(x),
    "the identity of a dtype": lambda n, x: n.a(x) if x.dtype is torch.float64 else n.b(x),
    "the identity of a tensor": lambda n, x: n.a(x) if x.contiguous() is x else n.b(x),
    "a dtype as a key": lambda n, x: n.a(x) * {torch.float64: 2}.get(x.dtype, 1),
    "a None in passing": lambda n, x: n.a(x) if (extra := n.nothing(x)) is None else extra,
    "a layer with its own __call__": lambda n, x: n.a(n.doubled(x)),
    "a constant that adds the batch axis": lambda n, x: n.a(x[0]) * n.scale[None],
    "a second reader before BatchNorm": lambda n, x: (n.norm(y := n.a(x)), y),
    "a second reader before the activation": lambda n, x: (y := n.norm(n.a(x))).relu() + y,
    "an output added to itself": lambda n, x: (y := n.a(x)) + y,
    "a broadcast residual": lambda n, x: (x[:, :, :1] + n.a(x)).relu(),
    "a residual that widens the output": lambda n, x: (lambda small: n.b(small) + x)(x[:, :, :1]),
    "a number as residual": lambda n, x: (lambda size: n.a(x) + size)(x.shape[0]),
    "a residual of another dtype": lambda n, x: x.float() + n.a(x),
    "a residual in the other format": lambda n, x: x.contiguous(memory_format=torch.channels_last) + n.a(x),
    "a scaled add": lambda n, x: torch.add(n.a(x), x, alpha=2),
    "a constant along the width": lambda n, x: n.a(x)[..., :2].clone() * n.b(x[..., :2]).mul(n.scale.flatten()),
    "a subtraction from a constant": lambda n, x: 1 - n.a(x),
    "BatchNorm after the activation": lambda n, x: n.norm(n.a(x).relu()),
    "a pool before SiLU": lambda n, x: F.silu(F.max_pool2d(n.a(x), 2)),
    "another pool": lambda n, x: F.max_pool2d(n.a(x), 2, ceil_mode=True),
    "the tanh form of GELU": lambda n, x: F.gelu(n.a(x), approximate="tanh"),
    "a filter made from the input": lambda n, x: n.norm(F.conv2d(x, x[:, :, :3, :3])),
    "a branch on values": lambda n, x: n.norm(n.a(x)) if x.sum() > 0 else n.b(x),
    **{
        function.__name__.replace("_", " "): function
        for function in (
            overwritten_input, overwritten_alias, residual_changed_on_the_way, activation_as_a_statement,
            shape_before_the_pool, assigned_slice, accumulator, type_check, counter, running_buffer, autocast_block,
            caught_error, counter_in_another_object, constant_overwritten_by_a_layer, structural_match, absent_result,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("name", HAZARDS)
def test_results_survive(device, name):
    others = {"state": SimpleNamespace(calls=0), "nothing": Nothing(), "doubled": Doubled(2, 2, 1)}
    check_fused(Net(HAZARDS[name], **others), device, images(h=7))


def test_a_question_with_a_sure_answer_does_not_stop_fusion(device):
    def wiring(net, x):
        shortcut = x if net.b.bias is None else net.b(x)
        y = net.norm(net.a(x))
        return y if shortcut is None else y + shortcut

    outer = sys.gettrace()
    assert check_fused(Net(wiring), device) == ["conv2d"]
    assert sys.gettrace() is outer


def test_a_key_that_an_input_lacks_is_seen_to_be_absent(device):
    model = Net(lambda n, batch: n.a(batch["x"]) if batch.get("mask") is None else n.b(batch["x"]))
    check_fused(model, device, {"x": images()})


class ScalesAFilter(Net):
    def forward(self, x):
        self.block.a.weight.data.mul_(2)
        return self.block(x)


class MovesAMean(Net):
    def forward(self, x):
        self.block.norm.running_mean.add_(1)
        return self.block(x)


class LendsAFilter(Net):
    def forward(self, x):
        return torch.func.functional_call(self.block, {"a.weight": self.a.weight}, x)


@pytest.mark.parametrize("parent", [ScalesAFilter, MovesAMean, LendsAFilter])
def test_weights_that_a_parent_changes_are_not_frozen(device, parent):
    check_fused(parent(None, block=Net(residual_block)), device)


def test_batch_statistics_are_not_folded(device):
    check_fused(nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2, track_running_stats=False)), device)


def test_fresh_random_numbers_stay_fresh(device):
    fused = gpuconv.fuse(Net(lambda n, x: n.a(x) + torch.randn_like(n.scale)).to(device, torch.float64).eval())
    x = images().to(device)
    assert not torch.equal(fused(x), fused(x))


def test_a_list_that_the_model_fills_gets_real_tensors(device):
    model = Net(lambda n, x: n.seen.append(y := n.a(x)) or n.norm(y), seen=[])
    fused = gpuconv.fuse(model.to(device, torch.float64).eval())
    fused(images().to(device))
    assert [type(item) for item in fused.model.seen] == [torch.Tensor]


def test_an_attribute_set_by_the_parent_is_read_on_every_call(device):
    class Parent(Net):
        def forward(self, x):
            self.child.gain = len(x)
            return self.child(x)

    check_fused(Parent(None, child=Net(lambda n, x: n.a(x) * n.gain, gain=1)), device)


@pytest.mark.parametrize("extra", [(None,), (images(),), (images(), images())], ids=["None", "required", "optional"])
def test_arguments_that_were_not_traced_are_honoured(device, extra):
    class Optional(Net):
        def forward(self, x, shift, mask=None):
            y = self.norm(self.a(x))
            y = y if shift is None else y + shift
            return y if mask is None else y * mask

    check_fused(Optional(None), device, images(), *extra)


def test_hooks_still_run(device):
    model = Net(residual_block)
    model.a.register_forward_hook(lambda module, inputs, output: output * 2)
    model.relu.register_forward_pre_hook(lambda module, inputs: inputs[0] - 1)
    check_fused(model, device)


def test_a_hook_added_after_fusing_runs_until_it_is_removed(device):
    model, x, seen = Net(residual_block).to(device, torch.float64).eval(), images().to(device), []
    fused = gpuconv.fuse(model)
    fused(x)
    with fused.model.a.register_forward_hook(lambda module, inputs, output: seen.append(output)):
        fused(x)
    assert_close(seen, [model.a(x)])
    with Ops() as ops:
        fused(x)
    assert ops.names == ["conv2d"]


def test_a_pruned_model_fuses(device):
    model = Net(residual_block)
    prune.l1_unstructured(model.a, "weight", 0.5)
    check_fused(model, device)
