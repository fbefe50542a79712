"""A whole storage in one file: entries that lie elsewhere, as those on a server do."""

import torch

from typedtd._leaves import run
from typedtd._leaves.ops import copying, positions
from typedtd._record import Record, new
from typedtd._storage.fetching import Fetching
from typedtd._storage.views import Fetched


class Vault(Fetching):
    """It hides a record, gives only copies of that, and counts how often it is asked."""

    note = "in a vault"

    def __init__(self, hidden):
        self.hidden, self.fetch_count = hidden, 0
        self.nested = {k: in_vault(e) for k, e in hidden._data.items() if isinstance(e, Record)}

    def __iter__(self):
        return iter(self.hidden._data)

    def __len__(self):
        return len(self.hidden._data)

    def __contains__(self, key):
        return key in self.hidden._data

    def __getitem__(self, key):
        return self.nested[key] if key in self.nested else self.fetch(copying(), [key])._data[key]

    def __setitem__(self, key, entry):
        run(self.hidden._bind({key: entry}))
        self.__init__(self.hidden)

    def __delitem__(self, key):
        del self.hidden[key]
        self.__init__(self.hidden)

    def is_record(self, key):
        return key in self.nested

    def outline(self, key):
        return self.nested.get(key, self.hidden._data[key])

    def fetch(self, op, keys=None):
        self.fetch_count += 1
        source = self.hidden if keys is None else self.hidden._keep_keys(keys, True, True)
        rows = source._rebatch(op)._map(torch.clone)
        every = positions(source._batch)
        places = op.fn(every)
        if op.copies or places.untyped_storage().data_ptr() != every.untyped_storage().data_ptr():
            return rows
        return Fetched.tie_to(rows, self.record(), places)

    def put(self, index, values, mode, here):
        return self.hidden._put_rows(index, values, mode._replace(whole_rows=False))

    def record(self):
        return new(type(self.hidden), self, self.hidden._batch, self.hidden._traits)


def in_vault(record):
    return Vault(record).record()
