"""Records, steps, modules and schemas, to and from tensordict and TorchRL."""

from .._base.exports import publish_all as _publish_all
from ._alias import alias_tensordict
from ._modules import to_torchrl_module
from ._specs import from_spec, to_spec
from ._steps import from_torchrl, to_torchrl
from ._tensordict import from_tensordict, to_tensordict

__all__ = [
    "alias_tensordict",
    "from_spec",
    "from_tensordict",
    "from_torchrl",
    "to_spec",
    "to_tensordict",
    "to_torchrl",
    "to_torchrl_module",
]

_publish_all(globals())
