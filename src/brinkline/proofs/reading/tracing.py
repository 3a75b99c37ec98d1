"""Run a model on a tensor that has no memory to read, and write down what is done with it.

This happens below hooks, TorchScript and exported programs, where every operation is one of
torch's own. The model can learn nothing of the numbers but through those operations, so what is
written down holds for every input.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from brinkline.proofs.graphs.graph import Node, Unprovable
from brinkline.proofs.reading.building import Builder, NoRule, Value
from brinkline.proofs.reading.moves import MOVES, move
from brinkline.proofs.reading.rules import RULES
from brinkline.proofs.reading.traced import Traced, plain

_WIDE = (torch.float32, torch.float64)
# What these return does not depend on the input, but the model may write the input into it.
_BLANKS = {
    name
    for fill in ("zeros", "ones", "full", "empty")
    for name in (fill, f"{fill}_like", f"new_{fill}")
} | {"zero"}
# Their schemas do not say that they share memory with their input.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


class Tracer(TorchDispatchMode):
    def __init__(self, builder: Builder, network: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.builder, self.network, self.is_open = builder, network, True
        self.refusal: Unprovable | None = None  # kept, since the model may swallow the exception
        # By the number of its node: what a possible last step was given, and the step.
        self.heads: dict[int, tuple[Value, Callable[[Tensor], Tensor]]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports its compiler, which takes a second or two

    def start(self, row: Tensor) -> Traced:
        return self._wrap(row.clone(), self.builder.add(Node(tuple(row.shape))))

    def refuse(self, deed: str) -> NoReturn:
        self.refusal = self.refusal or Unprovable(f"{self._layer()} {deed}")
        raise self.refusal

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, func._schema
        name = schema.name.removeprefix("aten::").removesuffix("_")
        if name not in RULES and torch._C._dispatch_has_kernel_for_dispatch_key(
            func.name(), "CompositeImplicitAutograd"
        ):  # under inference_mode these arrive whole
            with self:
                return func.decompose(*args, **kwargs)
        # Attention has this tag for a dropout that is off, and is refused for itself.
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            self.refuse(f"draws random numbers ({name})")
        if name == "_assert_tensor_metadata":  # in exported programs; it reads no value
            return func(*plain(args), **kwargs)
        if name not in _BLANKS and not any(map(self._is_own, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        given = [
            args[at] if at < len(args) else kwargs.get(formal.name, formal.default_value)
            for at, formal in enumerate(schema.arguments)
        ]
        aliases = [formal.alias_info for formal in schema.arguments]
        written = [a for a, alias in zip(given, aliases, strict=True) if alias and alias.is_write]
        if torch.Tag.inplace_view in func.tags or name == "as_strided" or "out" in kwargs:
            self.refuse(f"rearranges memory or fills an out= argument ({name})")
        if not all(map(self._is_own, tree_leaves(written))):
            self.refuse(f"writes what depends on its input into a mask or into its state ({name})")
        result = func(*plain(args), **plain(kwargs))
        if (aliases[0] and not written) or name in _UNDECLARED_VIEWS:
            return self._view(func, given[0], result, args[1:], kwargs)
        try:
            return self._record(func, name, given, tree_leaves(written), result)
        except Exception as error:
            failure = Unprovable(f"{self._layer()} uses {name} in a way that has no proof rule")
            self.refusal = self.refusal or (error if isinstance(error, Unprovable) else failure)
            raise self.refusal from error

    def _view(self, func: Any, base: Any, result: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.ops.aten.view.dtype or any(
            each.dtype != base.dtype or each.is_neg() for each in tree_leaves(result)
        ):
            self.refuse("reads the bits of its numbers")
        names = iter(tree_leaves(func(base.labels, *args, **kwargs)))
        return tree_map_only(Tensor, lambda view: Traced(view, next(names), self), result)

    def _record(self, func: Any, name: str, given: Any, written: list[Traced], result: Any) -> Any:
        operands = tree_map_only(Traced, self._operand, given)
        outputs = [each.numbers for each in written] or tree_leaves(result)
        if name in _BLANKS or not any(isinstance(each, Value) for each in tree_leaves(operands)):
            if not written and not (name in _BLANKS and result.dtype in _WIDE):
                return result
            values = [self.builder.named(each) for each in outputs]
        elif torch.Tag.dynamic_output_shape in func.tags and _steered(name, operands):
            self.refuse(f"makes a shape that depends on its input ({name})")
        elif not all(isinstance(each, Tensor) for each in outputs):
            self.refuse("reads a value to decide what to do: its control flow depends on the data")
        else:
            values = self._apply(func, name, operands, outputs)
        for target, value in zip(written, values, strict=False):
            target.labels.copy_(value.names.clone())
        if written:
            return None if result is None else written[0] if len(written) == 1 else tuple(written)
        pending = iter(values)
        return tree_map_only(Tensor, lambda numbers: self._wrap(numbers, next(pending)), result)

    def _apply(self, func: Any, name: str, operands: Any, outputs: list[Tensor]) -> list[Value]:
        """One value for each output. Only the first can have a rule."""
        reason, values = f"uses {name}, which has no proof rule", []
        try:
            if outputs[0].dtype not in _WIDE or outputs[0].numel() == 0:
                if name == "_to_copy" or (name in RULES and outputs[0].numel()):
                    reason = f"computes in {outputs[0].dtype}, and proofs need float32 or float64"
            elif name == "_to_copy":
                values.append(operands[0])
            elif name in MOVES:
                values.append(move(func, operands, MOVES[name], outputs[0].dtype))
            elif name in RULES:
                values.append(RULES[name](*operands))
        except NoRule as how:
            reason = f"{reason} {how}"
        for output in outputs[len(values) :]:
            unknown = Node(tuple(output.shape), obstacle=f"{self._layer()} {reason}")
            values.append(self.builder.add(unknown))
        if _keeps_order(name, operands):
            x, options = operands[0], operands[1:]
            step = getattr(torch.ops.aten, name)
            head = x.moved(x.names.clone()), lambda z: step(z.view(-1, *x.shape[1:]), *options)
            self.heads[len(self.builder.nodes) - 1] = head
        return values

    def _operand(self, traced: Traced) -> Value | Tensor:
        return self.builder.operand(traced.labels) if self._is_own(traced) else traced.numbers

    def _is_own(self, value: Any) -> bool:
        return isinstance(value, Traced) and value.tracer is self

    def _wrap(self, numbers: Tensor, value: Value) -> Traced:
        # With the same strides, a view of one is a view of the other.
        names = value.names.new_empty_strided(numbers.shape, numbers.stride())
        return Traced(numbers, names.copy_(value.names.view(numbers.shape)), self)

    def _layer(self) -> str:
        """The innermost module that is running."""
        is_module = isinstance(self.network, nn.Module)
        paths = {id(each): path for path, each in self.network.named_modules()} if is_module else {}
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), nn.Module):
            frame = frame.f_back
        module = frame.f_locals["self"] if frame else self.network
        if module is self.network:
            return "the model"
        return " ".join(
            filter(None, ["the layer", paths.get(id(module)), f"({module._get_name()})"])
        )


def _keeps_order(name: str, operands: list[Any]) -> bool:
    """Whether a proof may stop before this step, if it is the last."""
    if name == "sigmoid":
        return bool(operands[0].shape in ((1,), (1, 1)))
    if name not in ("_softmax", "_log_softmax", "argmax"):
        return False
    shape, dim = operands[0].shape, operands[1]
    return bool(dim and dim % len(shape) and shape[dim] == math.prod(shape))


def _steered(name: str, operands: list[Any]) -> bool:
    return name != "index" or any(isinstance(each, Value) for each in operands[1])
