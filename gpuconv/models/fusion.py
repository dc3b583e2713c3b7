"""`fuse`."""

import logging
from collections.abc import Iterator

import torch
from torch import fx, nn

from gpuconv.models.classes import original_class
from gpuconv.models.conversion import Skip, clone, convert_except, require_module, retarget, skipped_modules
from gpuconv.models.fused import FusedForward, FusedModel
from gpuconv.models.rewriter import Rewriter
from gpuconv.models.scanning import assigned_attributes
from gpuconv.models.tracer import Tracer, required_arguments

_log = logging.getLogger(__name__)


def _untraced(model: nn.Module) -> Iterator[nn.Module]:
    """Modules whose behaviour is set from outside their own `forward`, so that no graph can stand in for them."""
    for module in model.modules():
        hooked = module._forward_pre_hooks and module._parameters  # as by pruning, which recomputes the weight
        if hooked or "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
            yield module
        elif assigned := assigned_attributes(original_class(module)):  # as in `block.size = x.shape[2:]`
            yield from (inner for inner in module.modules() if assigned & (vars(inner) | inner._parameters).keys())


def _trace(module: nn.Module, tracer: Tracer) -> fx.Graph | None:
    try:
        return None if module in tracer.opaque else tracer.trace_module(module)
    except Exception as error:  # Tracing runs the user's code on proxies, which can fail in any way.
        _log.info("fusing %s part by part: %s", type(module).__name__, error)
        return None


def _fuse_parts(model: nn.Module, untraced: set[nn.Module]) -> Iterator[fx.GraphModule]:
    """Give each largest traceable part a fused `forward`."""
    pending, visited = [model], set()
    while pending:
        module, tracer = pending.pop(), Tracer(untraced)
        if module in visited:
            continue
        visited.add(module)
        if (graph := _trace(module, tracer)) is None:
            pending += module.children()
            continue
        pending += [module.get_submodule(node.target) for node in graph.find_nodes(op="call_module")]
        retarget(graph, ours=True)
        if fused := Rewriter(module, graph, tracer.constants).rewrite():
            vars(module)["forward"] = FusedForward(module, fused, required_arguments(module))
            yield fused


def fuse(model: nn.Module, skip: Skip = ()) -> FusedModel:
    """A copy of the model for inference, in which each convolution does the work that follows it in one kernel.

    BatchNorm is folded into the filters; residual adds, activations and 2x2 max pooling join the kernel. The weights
    are frozen as they are now, and the original model is untouched. `skip` is as in `convert`.
    """
    require_module("fuse", model)
    for name, module in model.named_modules():
        if module.training:
            raise ValueError(f"fuse: {name or 'the model'} is in training mode; call model.eval() first")
    originals, copy = skipped_modules(model, skip), clone(model)
    skipped = {twin for module, twin in zip(model.modules(), copy.modules(), strict=True) if module in originals}
    convert_except(copy, skipped)
    with torch.no_grad():
        return FusedModel(copy, list(_fuse_parts(copy, {*skipped, *_untraced(copy)})))
