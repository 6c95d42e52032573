"""The engine uses PyTorch's private names only here. Any release may drop one, so each is tried on import."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from operator import is_
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

_STORES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _dispatch_mode() -> Any:
    return import_module("torch.utils._python_dispatch").TorchDispatchMode


def without_dispatch_modes() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = import_module(
        "torch.utils._python_dispatch"
    )._disable_current_modes()
    return context


def current_dispatch_mode() -> Any:
    return import_module("torch.utils._python_dispatch")._get_current_dispatch_mode()


def transforms_are_active() -> bool:
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def transforms_are_vmap_or_grad() -> bool:
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return forward_ad._current_level < 0 and all(level.key().name in ("Vmap", "Grad") for level in levels)


def outside_transforms() -> AbstractContextManager[Any]:
    return _without_transforms() if not MISSING and transforms_are_active() else nullcontext()


@contextmanager
def _without_transforms() -> Iterator[None]:
    """`torch.func.grad` also forbids hooks on saved tensors, which are allowed again here."""
    autograd = torch._C._autograd
    forbidden = autograd._saved_tensors_hooks_get_disabled_error_message()
    with _functorch().temporarily_clear_interpreter_stack():
        autograd._saved_tensors_hooks_enable()
        try:
            yield
        finally:
            if forbidden is not None:
                autograd._saved_tensors_hooks_disable(forbidden)


def _functorch() -> Any:
    return import_module("torch._functorch.pyfunctorch")


def wrappers(tensor: Tensor) -> Iterator[tuple[Tensor, int | None]]:
    """Yield a tensor and each one that it wraps in turn. With each comes the axis of the next that it maps over."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        yield tensor, functorch.maybe_get_bdim(tensor) if functorch.is_batchedtensor(tensor) else None
        tensor = functorch.get_unwrapped(tensor)
    yield tensor, None


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@contextmanager
def unobserved() -> Iterator[None]:
    """Leave every transform and dispatch mode."""
    with outside_transforms(), nullcontext() if MISSING else without_dispatch_modes():
        yield


def dispatch_modes() -> int:
    return torch._C._len_torch_dispatch_stack()


def function_modes() -> int:
    return torch._C._len_torch_function_stack()


def without_subclasses() -> AbstractContextManager[Any]:
    """Within this, a subclass of Tensor is treated as a plain one."""
    return torch._C.DisableTorchFunctionSubclass()


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def has_storage(tensor: Tensor) -> bool:
    return bool(torch._C._has_storage(tensor) and not tensor._is_zerotensor())


def has_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).get, _HOOKS))


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def cached_weights() -> dict[Any, Any] | None:
    """Return the cache of `parametrize.cached()`, while that is active."""
    return parametrize._cache if parametrize._cache_enabled else None


def stores(module: nn.Module) -> list[dict[str, Any]]:
    """Return the module's own parameters, buffers and children, in a tenth of the public methods' time."""
    own = vars(module)
    return [own[store] for store in _STORES if store in own]


def recurrent_weights(layer: nn.RNNBase) -> list[Any]:
    """List the weights that PyTorch's own `forward` would use now, however they were put there."""
    names = layer._flat_weights_names
    if "parametrizations" in layer._modules:  # Kept in the list, computed weights would stop it being copied.
        return [getattr(layer, name) for name in names]
    # This is PyTorch's own check for the usual case, without its slow look-ups.
    if not (
        all(map(is_, layer._flat_weights, map(layer._parameters.get, names)))
        and vars(layer).keys().isdisjoint(names)
    ):
        layer._update_flat_weights()
    return layer._flat_weights


def recurrent_weight_names(layer: nn.RNNBase) -> list[str]:
    return layer._flat_weights_names


def mutates(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give all arguments of an ATen call by name, with their defaults. Any other function has none."""
    declared = op._schema.arguments if hasattr(op, "_schema") else []
    named = {each.name: each.default_value for each in declared}
    return named | dict(zip(named, args, strict=False)) | kwargs


def compiling_one_graph() -> bool:
    """Say whether the `torch.compile` in progress forbids a graph break. If that is unknown, assume so."""
    try:
        tracer = import_module("torch._dynamo.symbolic_convert").InstructionTranslator.current_tx()
        return bool(tracer.one_graph)
    except (ImportError, AttributeError):
        return True


def _first_missing() -> str | None:
    try:
        _dispatch_mode(), transforms_are_active(), has_storage(torch.empty(0)), has_global_hooks()
        (
            mutates(torch.ops.aten.neg.default),
            dispatch_modes(),
            _functorch().temporarily_clear_interpreter_stack,
        )
        torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
        transforms_are_vmap_or_grad(), list(wrappers(torch.empty(0))), without_function_modes()
        without_dispatch_modes(), current_dispatch_mode()
        function_modes(), without_subclasses(), saved_tensors_are_hooked()
        cached_weights(), parametrize._cache
        for name in (*_STORES, *_HOOKS):
            getattr(nn.Module(), name)
    except (ImportError, AttributeError) as error:
        return f"PyTorch {torch.__version__} lacks a name that the compiler needs ({error})"
    return None


MISSING = _first_missing()

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = object if MISSING else _dispatch_mode()


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes seconds.
