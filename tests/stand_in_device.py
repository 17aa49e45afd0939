"""A second device for machines with no GPU. It computes on the CPU, and refuses what CUDA refuses.

Importing this module makes the device torch's accelerator for good, so it belongs in a process of its own:
`pytest -p stand_in_device`.
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.autograd.set_multithreading_enabled(False)
torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor(..., device=)` would bypass Python

DEVICE, CPU, aten = torch.device("standin", 0), torch.device("cpu"), torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
FILLS = {aten.fill_, aten.masked_fill, aten.masked_fill_, *INDEXING}
NO_CPU_SCALARS = {aten.clamp, aten.clamp_, aten.lerp, aten.lerp_, aten.addcmul, aten.addcmul_}
PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm}


class Remote(torch.Tensor):
    """A tensor on the device. Its values are those of `inner`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=DEVICE
        )
        torch._C._set_conj(self, inner.is_conj())
        torch._C._set_neg(self, inner.is_neg())
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **(kwargs or {}))

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.inner = other.inner

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy.")
        return self.cpu().numpy(force=True)

    def tolist(self):
        return self.inner.tolist()

    def __format__(self, spec):
        return format(self.inner, spec)

    def __repr__(self):
        return f"Remote({self.inner!r})"


def _run(op, *args, **kwargs):
    given, strays, leaves = {}, [], kwargs.get("device") == CPU

    def unwrap(tensor):
        inner = tensor.inner if isinstance(tensor, Remote) else tensor
        given[id(inner)] = tensor
        strays.extend([tensor] * (inner is tensor))
        return inner

    inner_args, options = _each(unwrap, args), {key: _each(unwrap, value) for key, value in kwargs.items()}
    _check(op, args, strays)
    if "device" in options:
        options["device"] = CPU
    if torch.Tag.nondeterministic_seeded in op.tags and not (leaves or options.get("generator")):
        stream = torch.get_rng_state()  # the CPU's seed does not reach a GPU, and its stream is not drawn on
        torch.default_generator.seed()
        result = op(*inner_args, **options)
        torch.set_rng_state(stream)
    else:
        result = op(*inner_args, **options)
    for x in given.values() if op._schema.is_mutable else ():
        if isinstance(x, Remote) and (x.shape, x.stride()) != (x.inner.shape, x.inner.stride()):
            x.data = Remote(x.inner)  # an operation in place has changed its shape
    return result if leaves else _each(lambda x: given[id(x)] if id(x) in given else Remote(x), result)


def _each(change, value):
    if isinstance(value, list | tuple):
        return [_each(change, item) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def _check(op, args, strays):
    """`strays` are the CPU tensors among the arguments."""
    kind = op.overloadpacket
    if kind in INDEXING:
        strays = [x for x in strays if not any(x is index for index in args[1])]
    if strays and (kind in FILLS or (torch.Tag.pointwise in op.tags and kind not in NO_CPU_SCALARS)):
        strays = [x for x in strays if x.ndim or (x is args[0] and op._schema.is_mutable)]
    if strays and kind is not aten.copy_:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {DEVICE} and cpu.")
    if kind in PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"{op} is not implemented for {args[0].dtype}.")


class Generator(torch.Generator):
    """Takes the place of `torch.Generator`, which cannot be made for a device that is written in Python."""

    def __new__(cls, device=CPU):
        self = super().__new__(cls)
        self.serves = torch.device(device).type
        return self


class MatchingGenerators(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        generator = kwargs and kwargs.get("generator")
        if isinstance(generator, Generator) and generator.serves != result.device.type:
            raise RuntimeError(f"Expected a generator for {result.device} but found {generator.serves}.")
        return result


def _lstm_cell(from_input, from_hidden, memory, input_bias, hidden_bias):
    """torch has this step for accelerators only."""
    admit, keep, fresh, show = (from_input + from_hidden + input_bias + hidden_bias).chunk(4, -1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * fresh.tanh()
    return show.sigmoid() * memory.tanh(), memory, memory


torch.Generator = Generator
MatchingGenerators().__enter__()
_every, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every.fallback(_run, "PrivateUse1")
_aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
