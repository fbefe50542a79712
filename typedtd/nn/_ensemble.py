"""Several copies of a module, run at once."""

from __future__ import annotations

from typing import Any

import torch

from .._api.collection import TensorCollection, TensorDict, TensorDictParams
from .._base.errors import Fault, ValidationError, brief, mismatch
from .._base.keys import NestedKey, Path
from ._access import destination, has_unlisted_keys, present, write
from ._base import TensorDictModuleBase, Transform, initializer
from ._sequence import needed_keys


class EnsembleModule(Transform):
    """Runs a module under `vmap` with several sets of parameters, each initialised anew.

    The result is a new record, whose first dimension goes over the copies. Each trainable parameter
    must be initialised by a `reset_parameters`, of its own module or of one around it.

    Args:
        module: The module. Its own parameters are left unused; the copies are in `params_td`.
        num_copies: How many.
        expand_input: Give every copy the whole input. If false, each gets one row of it.
    """

    def __init__(
        self, module: TensorDictModuleBase, num_copies: int, expand_input: bool = True
    ) -> None:
        super().__init__()
        if not isinstance(module, TensorDictModuleBase):
            raise TypeError(f"expected a TensorDictModuleBase, not {brief(module)}")
        if num_copies < 1:
            raise ValueError(f"num_copies is 1 or more, not {num_copies}")
        self.module: TensorDictModuleBase = module
        self.in_keys: list[NestedKey] = list(module.in_keys)
        self.out_keys: list[NestedKey] = list(module.out_keys)
        self.expand_input: bool = expand_input
        self._needed = needed_keys(module)
        copies = [module] * num_copies
        self.params_td: TensorDictParams = TensorDict.from_modules(*copies, as_module=True)
        if num_copies > 1 and (paths := self._find_never_reset()):
            hint = "Every copy would start equal. Initialise it in its module's reset_parameters()"
            faults = [Fault(path, "a value for each copy", "only one", hint) for path in paths]
            raise ValidationError(faults, "EnsembleModule")
        self.reset_parameters_recursive()

    def _find_never_reset(self) -> list[Path]:
        """The trainable parameters that are still all NaN after a trial that starts with NaN."""
        trial = self.params_td[:1]._map(lambda tensor: tensor.detach().clone())
        places: dict[int, list[Path]] = {}
        unused = "module" if isinstance(self.module, EnsembleModule) else None
        for path, entry in self.params_td._walk():
            if path[0] != unused and _is_trained(entry):
                places.setdefault(id(entry), []).append(path)
                trial._find(path).fill_(torch.nan)
        with torch.random.fork_rng(devices=[]):
            self.reset_parameters_recursive(trial)

        def is_blank(path: Path) -> bool:
            tensor = trial._find(path)
            return tensor.numel() > 0 and bool(tensor.isnan().all())

        return [tied[0] for tied in places.values() if all(map(is_blank, tied))]

    def _has_unlisted_keys(self) -> bool:
        return has_unlisted_keys(self.module)

    def reset_parameters(self) -> None:
        """Initialise each copy anew."""
        self.reset_parameters_recursive()

    def reset_parameters_recursive(
        self, parameters: TensorCollection | None = None
    ) -> TensorCollection | None:
        """Initialise each copy anew, or each row of `parameters`, which are then returned."""
        stacked = self.params_td if parameters is None else parameters
        for row in stacked._map_aliasing(torch.Tensor.detach):
            with TensorCollection.to_module(row, self.module, preserve_module_state=False):
                self.module.reset_parameters_recursive()
                if (reset := initializer(self.module)) is not None:
                    reset()
        return parameters

    def _transform(self, record: Any, out: Any) -> Any:
        params = self.params_td._copy()
        if not self.expand_input and record._batch[:1] != params._batch:
            expected = f"a batch size that starts with {list(params._batch)}, a row for each copy"
            raise mismatch(expected, str(list(record._batch)))

        def run(own: Any, given: Any) -> Any:
            with TensorCollection.to_module(own, self.module):
                return self.module(given._copy())

        dims = 0, None if self.expand_input else 0
        result = torch.vmap(run, dims, randomness="different")(params, record)
        if out is None and self._all_out_keys is None:
            return result
        whole = record._expand_batch(result._batch) if self.expand_input else record._copy()
        return write(destination(whole, True, out), present(result, self.out_keys))


def _is_trained(entry: Any) -> bool:
    return isinstance(entry, torch.nn.Parameter) and entry.requires_grad and not entry.is_meta
