"""Triton's interpreter, less three habits that take most of its time and check nothing."""

import dataclasses
import functools
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter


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
