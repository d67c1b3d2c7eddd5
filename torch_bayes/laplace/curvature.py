"""BackPACK's part: one backward pass gives every layer's gradients, example by example.

The Gauss-Newton matrix is a sum of squared per-example gradients, one for each column of the
likelihood's Hessian's square root. So BackPACK's first-order machinery serves, with one pass a
column, and autograd carries the columns through whatever lies between the layers: sums, functional
and in-place operations, attention, frozen layers.

BackPACK's own rules serve BatchNorm, and grouped and transposed convolutions. Two are
registered here: one keeps Linear layers and convolutions as factors, with each position as an
extra example (Grosse and Martens 2016), and one covers every other simple layer by ``torch.func``.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from backpack import backpack, disable, extend, memory_cleanup
from backpack.context import CTX
from backpack.extensions import BatchGrad
from backpack.extensions.firstorder.base import FirstOrderModuleExtension
from torch import Tensor, nn

from .blocks import Block, Jacobian
from .layers import UnservedLayerError, is_factored, layer_inputs, units_last
from .network import Network

# Its rule for embeddings is left out: it builds a one-hot tensor of vocabulary × tokens.
_STOCK_RULES = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_MODULE_MACHINERY = frozenset(vars(nn.Module()))
_DIFFERENTIATED = "the forward pass differentiates through it"


class _Factors(FirstOrderModuleExtension):  # type: ignore[misc]
    """Keeps the output's gradient. With the layer's input, that is the whole Jacobian."""

    def __call__(self, extension: Any, module: Any, g_inp: Any, g_out: Sequence[Tensor]) -> None:
        module.output_grad = g_out[0]


class _AnyLayer(FirstOrderModuleExtension):  # type: ignore[misc]
    """Per-example gradients of a layer that BackPACK has no rule for, such as LayerNorm."""

    def __call__(self, extension: Any, module: Any, g_inp: Any, g_out: Sequence[Tensor]) -> None:
        params = {name: p for name, p in module.named_parameters() if p.requires_grad}
        plain = _twin(module, ())

        def gradients(x: Tensor, grad: Tensor) -> Any:
            def run(values: dict[str, Tensor]) -> Tensor:
                return torch.func.functional_call(plain, values, x.unsqueeze(0))

            return torch.func.vjp(run, params)[1](grad.unsqueeze(0))[0]

        if torch.is_grad_enabled():  # Under vmap, LayerNorm's second derivative is wrong.
            rows = [gradients(*pair) for pair in zip(module.input0, g_out[0], strict=True)]
            batches = {name: torch.stack([row[name] for row in rows]) for name in params}
        else:
            batches = torch.func.vmap(gradients)(module.input0, g_out[0])
        for name, batch in batches.items():
            setattr(params[name], extension.savefield, batch)


class _Extension(BatchGrad):  # type: ignore[misc]
    """``BatchGrad`` with one rule for each kind of layer, and errors that name the layer."""

    def __init__(self, layers: Sequence[nn.Module], factored: bool) -> None:
        super().__init__()
        self.layers = set(layers)
        for kind in set(map(type, layers)):
            if factored or kind not in _STOCK_RULES:
                rule = _Factors() if factored else _AnyLayer()
                self.set_module_extension(kind, rule, overwrite=True)

    def __call__(self, module: Any, g_inp: Any, g_out: Any) -> None:
        if module in self.layers:
            try:
                super().__call__(module, g_inp, g_out)
            except (RuntimeError, ValueError, AssertionError, AttributeError) as error:
                raise UnservedLayerError(module.layer_name, str(error)) from error


class BackpackPass:
    """One forward pass, in which each call of a watched layer runs on a fresh, extended twin.

    A twin has the layer's weights, but none of its hooks. So the user's hooks act outside what
    BackPACK sees, a layer may be called twice, and nothing of BackPACK's stays on the network.
    """

    def __init__(self, network: Network, blocks: Sequence[Block], size: int) -> None:
        self.network, self.size = network, size
        self.blocks = [block for block in blocks if block.layer is not None]
        self.calls: defaultdict[str | None, list[Any]] = defaultdict(list)
        self.params = {name: network.parameters[name] for b in self.blocks for name in b.shapes}
        # Every twin adds this zero. Its gradient passes all of them, and needs no weight's.
        self._anchor = torch.zeros((), device=network.device, requires_grad=True)
        self._inputs: dict[str | None, Tensor] = {}
        self._has_run = False

    def run(self, inputs: Any) -> Tensor:
        is_first_look = self.network.derivatives.found is None
        with self._watching():
            self.output = self.network(inputs)
            if is_first_look and self.network.derivatives.found:  # That look may be two passes.
                self.release()
                self.calls.clear()
                self.output = self.network(inputs)
        self._has_run = True
        return self.output

    def release(self) -> None:
        """A twin and its output's graph refer to each other, where Python's collector is blind."""
        for twins in self.calls.values():
            for twin in twins:
                memory_cleanup(twin)
                vars(twin).pop("output_grad", None)

    def inputs_of(self, block: Block) -> Tensor:
        """A factored block's inputs, (n, positions, inputs)."""
        if block.layer not in self._inputs:
            parts = [layer_inputs(t, t.input0, block, self.size) for t in self.calls[block.layer]]
            self._inputs[block.layer] = self._joined(parts, block, block.inputs)
        return self._inputs[block.layer]

    def is_head(self, block: Block) -> bool:
        """Whether the block's layer gave the network's outputs, as they are."""
        if not block.factored or len(twins := self.calls[block.layer]) != 1:
            return False
        own = units_last(twins[0], twins[0].output, self.size)
        same_shape = own.numel() == self.output.numel() and block.units == self.output.shape[-1]
        return same_shape and torch.equal(own.flatten(), self.output.flatten())

    def jacobians(self, directions: Tensor, differentiable: bool) -> list[Jacobian]:
        """Each block's Jacobian along directions in the outputs, (c, n, …, C)."""
        stacks = self._gradients(directions, differentiable)
        return [
            Jacobian(self.inputs_of(block), stack) if block.factored else Jacobian.of_column(stack)
            for block, stack in zip(self.blocks, stacks, strict=True)
        ]

    def check_rows(self) -> None:
        """Refuse a layer whose rows are not the examples in order, as when a model sorts them.

        Scaling each example's direction must scale its own rows' gradients, and no others. Powers
        of two do that without rounding.
        """
        if self.size == 1 or not self.blocks:
            return
        generator, output = torch.Generator().manual_seed(0), self.output.detach()
        codes = torch.randperm(self.size, generator=generator, device="cpu") % 64
        scales = ((-1) ** codes * 2.0 ** (codes // 2 - 16)).to(output)
        plain = torch.randn(output.shape, generator=generator, device="cpu").to(output)
        directions = torch.stack([plain, (plain.movedim(0, -1) * scales).movedim(-1, 0)])
        with torch.no_grad():
            stacks = [stack.flatten(2) for stack in self._gradients(directions, False)]
            floor = 1e-5 * sum(stack[0].norm(dim=1) for stack in stacks)
            for block, (expected, scaled) in zip(self.blocks, stacks, strict=True):
                errors = (scaled / scales.unsqueeze(1) - expected).norm(dim=1)
                if (errors > 0.01 * expected.norm(dim=1) + floor).any():
                    raise UnservedLayerError(block.layer, "its rows are not the examples in order")

    def _gradients(self, directions: Tensor, differentiable: bool) -> list[Tensor]:
        twins = [twin for each in self.calls.values() for twin in each]
        extensions = [
            _Extension([twin for twin in twins if is_factored(twin) == factored], factored)
            for factored in (True, False)
        ]
        # Stacking at the end would hold every gradient twice.
        stacks: list[Tensor] = []
        with backpack(*extensions, retain_graph=True):
            for column, direction in enumerate(directions):
                self._backward(direction, differentiable)
                grads = [self._take_gradient(block) for block in self.blocks]
                stacks = stacks or [grad.new_empty(len(directions), *grad.shape) for grad in grads]
                for stack, grad in zip(stacks, grads, strict=True):
                    stack[column] = grad
        return stacks

    def _backward(self, direction: Tensor, differentiable: bool) -> None:
        if not self.output.requires_grad:
            return
        _, *strays = torch.autograd.grad(
            self.output,
            [self._anchor, *self.params.values()],
            direction,
            retain_graph=True,
            create_graph=differentiable,
            allow_unused=True,
        )
        # Twins have parameters of their own, so a gradient here came by some other way.
        for block in self.blocks:
            if any(strays.pop(0) is not None for _ in block.shapes):
                raise UnservedLayerError(block.layer, "its weights are also used outside it")

    def _take_gradient(self, block: Block) -> Tensor:
        twins = self.calls[block.layer]
        if block.factored:
            parts = []
            for twin in twins:
                grad = vars(twin).pop("output_grad", None)  # None if the outputs ignore this call.
                grad = torch.zeros_like(twin.output) if grad is None else grad
                parts.append(units_last(twin, grad, self.size))
            return self._joined(parts, block, block.units)
        [name] = block.shapes
        total = self.params[name].new_zeros(self.size, block.size)
        for twin in twins:
            grads = vars(twin.get_parameter(name.rpartition(".")[2])).pop("grad_batch", None)
            if grads is not None:
                total = total + grads.reshape(self.size, -1, block.size).sum(1)
        return total

    def _joined(self, parts: list[Tensor], block: Block, width: int) -> Tensor:
        if not parts:
            return self.params[next(iter(block.shapes))].new_zeros(self.size, 0, width)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        names = {block.layer for block in self.blocks if block.layer is not None}
        layers = {name: self.network.model.get_submodule(name) for name in names}
        handles, storing = len(CTX.hook_handles), disable.store_io
        try:
            disable.store_io = True
            for name, layer in layers.items():
                vars(layer)["forward"] = functools.partial(self._call_twin, name, layer)
            yield
        finally:
            for layer in layers.values():
                vars(layer).pop("forward", None)
            disable.store_io = storing
            # BackPACK would keep a handle for every twin until the process ends.
            del CTX.hook_handles[handles:]

    def _call_twin(self, name: str, layer: nn.Module, *inputs: Any, **named: Any) -> Tensor:
        if named or len(inputs) != 1 or not isinstance(x := inputs[0], Tensor):
            raise UnservedLayerError(name, "it takes more than one plain tensor")
        if x.ndim < 2 - isinstance(layer, nn.Embedding) or len(x) % self.size:
            shape = tuple(x.shape)
            raise UnservedLayerError(name, f"its input {shape} is not of {self.size} examples")
        if self.network.derivatives.found is False:
            return self._through_twin(name, layer, x)

        # A derivative through the layer uses its weights once more, where no twin sees it.
        def refuse(_: object) -> None:
            if not self._has_run:
                raise UnservedLayerError(name, _DIFFERENTIATED)

        try:
            output = self._through_twin(name, layer, x)
        except RuntimeError as error:  # BackPACK's hooks cannot run under torch.func.
            type(layer).forward(layer, x)  # Raises if the fault is the input's.
            raise UnservedLayerError(name, _DIFFERENTIATED) from error
        if output.requires_grad:
            output.register_hook(refuse)
        return output

    def _through_twin(self, name: str, layer: nn.Module, x: Tensor) -> Tensor:
        wanted = [local for local, param in layer.named_parameters() if param.requires_grad]
        twin: Any = _twin(layer, wanted)
        unwatched = _twin(twin, wanted)

        def forward(x: Tensor, anchor: Tensor) -> Tensor:
            if not isinstance(output := unwatched.forward(x), Tensor):
                raise UnservedLayerError(name, "it returns more than a tensor")
            return output + anchor

        twin.layer_name, twin.forward = name, forward
        self.calls[name].append(extend(twin))
        # BackPACK's hook forbids changing its result in place, as ReLU(inplace=True) would.
        return twin(x, self._anchor).clone()


def _twin(layer: nn.Module, wanted: Sequence[str]) -> nn.Module:
    """A layer without hooks on the same memory, whose ``wanted`` parameters need gradients."""
    twin = object.__new__(type(layer))
    nn.Module.__init__(twin)
    own = vars(layer).keys() - _MODULE_MACHINERY - {"forward", "_backpack_extend"}
    vars(twin).update({key: vars(layer)[key] for key in own}, training=False)
    for name in ("weight", "bias"):  # An absent one is registered as None, and is not listed.
        if getattr(layer, name, ...) is None:
            vars(twin)[name] = None
    for name, param in layer.named_parameters():
        twin.register_parameter(name, nn.Parameter(param.detach(), name in wanted))
    for name, buffer in layer.named_buffers():
        twin.register_buffer(name, buffer)
    return twin
