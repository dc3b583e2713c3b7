"""One op, from one describing function and one backward formula, with an entry for each way that PyTorch runs code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gpuconv.backends import tensors
from gpuconv.backends.tensors import Describe, require_one_device, view_of

_library = torch.library.Library("gpuconv", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _hashable(options: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tuple(option) if isinstance(option, list) else option for option in options)


class Operator:
    """Call it with every argument of the schema, in order: the tensors, then the options as ints, tuples and the like.

    `setup(ctx, inputs, output)` and `backward(ctx, *gradients)` are as in `torch.autograd.Function`, except that
    `backward` returns the tensors' gradients only. An output that the problem leaves out is None or an empty tensor.
    """

    def __init__(
        self,
        schema: str,
        describe: Describe,
        setup: Callable[..., None],
        backward: Callable[..., Sequence[Tensor | None]],
    ) -> None:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.gpuconv, name).default
        self.describe = describe
        arguments = self.op._schema.arguments
        self.tensor_count = sum("Tensor" in str(argument.type) for argument in arguments)
        no_gradients = (None,) * (len(arguments) - self.tensor_count)

        def full_backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            return (*backward(ctx, *gradients), *no_gradients)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._run(inputs)
            setup(ctx, inputs, output)
            return output

        for key in ("CPU", "CUDA"):
            _library.impl(name, self._kernel, key)
        torch.library.register_fake(self.op, self._fake, lib=_library)
        torch.library.register_autograd(self.op, full_backward, setup_context=setup, lib=_library)
        title = name.title().replace("_", "")
        plain = {"forward": staticmethod(forward), "backward": staticmethod(full_backward)}
        self._function: Any = type(title, (torch.autograd.Function,), plain)
        # torch.func needs `setup_context`, which makes `apply` several times dearer; so it has a Function of its own.
        transformable = {
            **plain,
            "forward": staticmethod(lambda *inputs: self.op(*inputs)),
            "setup_context": staticmethod(setup),
            "generate_vmap_rule": True,
        }
        self._transformable: Any = type(title, (torch.autograd.Function,), transformable)

    def _run(self, inputs: Sequence[Any]) -> Any:
        count = self.tensor_count
        outputs = tensors.run(self.describe, inputs[:count], tuple(inputs[count:]))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _kernel(self, *inputs: Any) -> Any:
        output = self._run(_hashable(inputs))
        if isinstance(output, Tensor):
            return output
        return tuple(inputs[0].new_empty(0) if tensor is None else tensor for tensor in output)

    def _fake(self, *inputs: Any) -> Any:
        given, first = inputs[: self.tensor_count], inputs[0]
        require_one_device([tensor.device for tensor in given if tensor is not None])
        views = [None if tensor is None else view_of(tensor) for tensor in given]
        outputs = [
            first.new_empty(0)
            if view is None
            else first.new_empty_strided(view.shape, view.strides, dtype=getattr(torch, view.dtype))
            for view in self.describe(*views, *_hashable(inputs[self.tensor_count :])).outputs.values()
        ]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __call__(self, *inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.op(*inputs)
        # The registered op would give forward-mode AD silent zeros; the Function raises.
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return self._transformable.apply(*inputs)
        if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
            return self.op(*inputs)
        differentiate = False
        for tensor in inputs[: self.tensor_count]:
            if tensor is not None:
                # The dispatcher resolves subclasses, batched gradients and lazily negated views.
                if type(tensor) not in _PLAIN_TYPES or not torch._C._has_storage(tensor) or tensor.is_neg():
                    return self.op(*inputs)
                differentiate = differentiate or tensor.requires_grad
        if differentiate and torch.is_grad_enabled():
            return self._function.apply(*inputs)
        return self._run(inputs)
