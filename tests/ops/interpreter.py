"""Triton's interpreter, without the habits that take most of its time and check nothing."""

import copy
import dataclasses
import functools
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter

# Each of these only computes tensors from its arguments, and a load also from memory.
OPERATORS = "add radd sub rsub mul rmul floordiv mod and or xor lshift rshift neg invert getitem"
OPERATORS += " eq ne lt le gt ge"
FUNCTIONS = "where maximum minimum exp2 fma load split reshape arange full"
METHODS = ["to", *(f"__{name}__" for name in OPERATORS.split())]


def _remember(owner, name, key):
    function, results = getattr(owner, name), {}

    def remembered(*arguments):
        if (known := key(*arguments)) not in results:
            results[known] = function(*arguments)
        return results[known]

    setattr(owner, name, remembered)


def _operand_types(semantic, a, a_is_scalar, b, b_is_scalar, divides):
    return a.name, a_is_scalar, b.name, b_is_scalar, divides


def _share_shapes():
    initialise, known = tl.tensor.__init__, {}

    def from_the_first_of_its_type(self, handle, type):
        if type.name not in known:
            initialise(self, handle, type)
            known[type.name] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = known[type.name]

    tl.tensor.__init__ = from_the_first_of_its_type


class Recording:
    """The operations that Triton's front end asks its builder for during one call of a builtin.

    The front end is the compiler's, so it never sees a tensor's values. Every call with the same
    types and constants therefore asks for the same operations, and can skip the front end.
    """

    def __init__(self, builtin, arguments, options):
        arguments = [_own_copy(x) for x in arguments]
        options = {name: _own_copy(x) for name, x in options.items()}
        given = (*arguments, *options.values())
        self.handles = [x.handle for x in given if isinstance(x, tl.tensor)]
        self.operations = []
        interpreter.interpreter_semantic.builder = self
        try:
            result = builtin(*arguments, **options)
        finally:
            interpreter.interpreter_semantic.builder = interpreter.interpreter_builder
        self.several = isinstance(result, tuple)
        self.results = [(self._place(x.handle), vars(x)) for x in _as_tuple(result)]

    def _place(self, value):
        """Return the index of `value` among the call's handles, or None if it is a constant."""
        return next((i for i, handle in enumerate(self.handles) if handle is value), None)

    def __getattr__(self, name):
        """Stand in for the builder."""
        operation = getattr(interpreter.interpreter_builder, name)

        def recorded(*operands):
            result = operation(*operands)
            places = [(self._place(x), x) for x in operands]
            if any(place is not None for place, _ in places):
                self.operations.append((operation, places))
                self.handles += _as_tuple(result)
            return result

        return recorded if callable(operation) else operation

    def replay(self, handles):
        """Return the builtin's result for other tensors, given their handles."""
        for operation, places in self.operations:
            handles += _as_tuple(operation(*[x if i is None else handles[i] for i, x in places]))
        tensors = []
        for place, fields in self.results:
            tensor = object.__new__(tl.tensor)
            tensor.__dict__.update(fields)
            if place is not None:
                tensor.handle = handles[place]
            tensors.append(tensor)
        return tuple(tensors) if self.several else tensors[0]


def _as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def _own_copy(x):
    """Copy a tensor and its handle, so that a recording of `x == x` has two operands."""
    return tl.tensor(copy.copy(x.handle), x.type) if isinstance(x, tl.tensor) else x


def _replay_calls(owner, name):
    builtin, recordings = getattr(owner, name), {}

    def replayed(*arguments, **options):
        if interpreter.interpreter_semantic.builder is not interpreter.interpreter_builder:
            return builtin(*arguments, **options)  # as a part of another builtin's recording
        kinds, handles = [*options], []
        for x in (*arguments, *options.values()):
            if type(x) is tl.tensor:
                kinds.append(x.type.name)
                handles.append(x.handle)
            elif type(x) is tl.constexpr and type(x.value) is tl.tensor:  # `CONSTANT * tensor`
                return builtin(*arguments, **options)
            else:
                kinds.append(repr(x))  # which tells 1 from 1.0, and 0.0 from -0.0
        key = tuple(kinds)
        if key not in recordings:
            recordings[key] = Recording(builtin, arguments, options)
        return recordings[key].replay(handles)

    setattr(owner, name, replayed)


@functools.cache
def hasten():
    """For the rest of the process, which then can't compile a kernel."""
    # It patches the language anew at each launch and at each call of a helper. Once is enough.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    unchanged = SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda function: unchanged
    # It repeats all 32-bit arithmetic in 64 bits, for assertions that it then ignores.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It works out the same few types and shapes again for every operation.
    _remember(tl.block_type, "with_element_ty", lambda block, element: (block.name, element.name))
    _remember(tl.block_type, "to_ir", lambda block, builder: block.name)
    _remember(interpreter, "_get_np_dtype", lambda dtype: dtype.name)
    _remember(type(interpreter.interpreter_semantic), "computation_type_impl", _operand_types)
    _share_shapes()
    for name in METHODS:
        _replay_calls(tl.tensor, name)
    for name in FUNCTIONS.split():
        _replay_calls(tl, name)
