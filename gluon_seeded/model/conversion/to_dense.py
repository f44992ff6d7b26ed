"""A whole net, from seeded layers back to stock ones."""

from __future__ import annotations

from mxnet import autograd
from mxnet.gluon import Block, Parameter

from ..._mx import arrays, blocks, origins, parameter
from ...nn import Buffer, VariationalDense
from ...nn.layer import SeededLayer
from ...nn.twin import Twin
from ...tape import compression, wrapper
from ...weight import SeededWeight
from ...weight.materialize import materialize
from . import carrying


def to_dense(net: Block) -> Block:
    """A copy of a net with stock layers and ordinary Parameters, which hybridizes and exports.

    A `VariationalDense` becomes a `Dense` of its means. Your own Blocks keep their classes, and
    get Parameters in the place of their seeded weights.
    """
    for _, block in blocks.walk(net):
        if isinstance(block, VariationalDense) and type(block) is not VariationalDense:
            raise TypeError(
                f"to_dense: {type(block).__name__} extends VariationalDense; no stock twin"
            )
    seeded = [param for param in blocks.first_names(net) if isinstance(param, SeededWeight)]
    for weight in seeded:
        carrying.check_plain(weight)
    carrying.check_patches("to_dense", net, set(seeded))
    params = {weight: _as_parameter(weight) for weight in seeded}
    twin = blocks.clone(net, params, {params[w]: carrying.attributes(w) for w in seeded})
    origins.untie(blocks.parameters(twin))
    for _, block in blocks.walk(twin):
        if type(block) is VariationalDense:
            for name in {"log_variance", "bias_log_variance"} & set(blocks.own_parameters(block)):
                blocks.remove_parameter(block, name)
        if isinstance(block, (SeededLayer, Twin)):
            block.__class__ = blocks.original_class(type(block))
        wrapper.unwrap(block)
        vars(block).pop(compression.ATTRIBUTE, None)
        if isinstance(block, Buffer) and seeded and not parameter.is_initialized(block.value):
            block.value.initialize(ctx=seeded[0].list_ctx())
    return twin


def _as_parameter(weight: SeededWeight) -> Parameter:
    param = Parameter(
        weight.name,
        weight.grad_req,
        weight.shape,
        init=weight.init,
        grad_stype="row_sparse" if weight.lazy_rows else "default",
    )
    param.lr_mult, param.wd_mult = weight.lr_mult, weight.wd_mult
    param.complete_shape = tuple  # for a user's forward: a no-op that pickles without this package
    with autograd.pause():
        contexts = weight.list_ctx()
        parameter.load_values(
            param, arrays.flavoured(materialize(weight.slice, contexts[0])), contexts
        )
    param.__class__ = vars(type(weight)).get("_origin", Parameter)
    return param
