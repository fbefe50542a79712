"""TorchRL's actors, and other modules of tensordict's, as policies."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from ..._base.keys import Path, to_path
from ..._storage.foreign import exported
from ...nn import interaction_type
from .._steps.episodes import NEXT
from .envs.protocol import Environments
from .envs.torchrl import TorchRLEnvironments, rows_of
from .fitting import Fitter
from .values import Array, Values, as_tensor

_IS_INIT = ("is_init",)


class Actor:
    """Calls an actor on what TorchRL's collectors would give it.

    Noise processes and recurrent modules expect their last outputs there, and "is_init".
    """

    def __init__(self, module: Any, envs: Environments) -> None:
        self._module, self._envs = module, envs
        self._fit = Fitter(envs.layout, ())
        written = [to_path(key) for key in getattr(module, "out_keys", ())]
        self._kept = {path[:1] for path in written + envs.actions}
        self._last: dict[Any, Any] = {}
        self._carried = [path[1:] for path in written if path[0] == NEXT]
        self._reads_init = _IS_INIT in map(to_path, getattr(module, "in_keys", ()))
        self.own: set[Path] = set()
        """What it reads, and neither the environment nor a primer gives. It fills these fields."""

    @staticmethod
    def takes(policy: object) -> bool:
        """Whether a policy takes a tensordict. Whoever has one has imported that library."""
        base = getattr(sys.modules.get("tensordict.nn"), "TensorDictModuleBase", None)
        if base is None or base.__module__.startswith("typedtd."):  # ours, under the alias
            return False
        random = getattr(sys.modules.get("torchrl.modules"), "RandomPolicy", ())
        return isinstance(getattr(policy, "_orig_mod", policy), (base, random))

    def __call__(self, state: Any, is_first: Array) -> Values:
        """Those of its outputs that the class of the steps has room for."""
        envs = self._envs
        if isinstance(envs, TorchRLEnvironments):
            result = envs.act(self._explore, state)
        else:
            result = self._act(exported(state), as_tensor(is_first))
        return self._fit(
            {
                path: value
                for path, value in rows_of(result, envs.count).items()
                if (path in self.own or (path[:1] in self._kept and path != _IS_INIT))
                and envs.layout.admits(path)
            }
        )

    def _act(self, tensordict: Any, is_first: Tensor) -> Any:
        """In an environment that does not itself hand the outputs on."""
        given = set(tensordict.keys(True))
        if not self._last:
            read = [*self._carried, *[_IS_INIT] * self._reads_init]
            self.own = {path for path in read if path not in tensordict.keys(True)}
        known = self._last | {"is_init": is_first.unsqueeze(-1)}
        tensordict.update({key: value for key, value in known.items() if key not in given})
        result = self._explore(tensordict)
        for path in self.own - {_IS_INIT}:  # a memory, which starts each episode at zero
            memory = result.get(path, result.get((NEXT, *path))).clone()
            memory[is_first if self._last else ...] = 0
            result.set(path, memory)
        carried = result.exclude(NEXT, "is_init", *self._envs.actions)
        self._last = dict(carried.update(result.get(NEXT, {})).items(True, True))
        return result

    def _explore(self, tensordict: Any) -> Any:
        peer = sys.modules["tensordict.nn"]
        kind = peer.probabilistic.interaction_type() or interaction_type()
        with peer.set_interaction_type(peer.InteractionType(kind.value if kind else "random")):
            return self._module(tensordict)
