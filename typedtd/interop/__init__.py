"""Records and schemas, to and from tensordict and TorchRL."""

from .._base.exports import publish_all as _publish_all
from ._alias import alias_tensordict
from ._specs import from_spec, to_spec
from ._tensordict import from_tensordict, to_tensordict

__all__ = ["alias_tensordict", "from_spec", "from_tensordict", "to_spec", "to_tensordict"]

_publish_all(globals())
