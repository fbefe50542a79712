/* The kernel: loops over many small tensors, for which a torch call each would take too long.
 *
 * Every function only answers yes or no. On no, which is None, it has changed nothing, and the
 * Python path takes over and explains. __init__.py says what each does.
 * It sees tensors through torch's DLPack table, and two more words of each where a trial has found
 * them, so it neither includes nor links any of torch.
 * It trusts no argument: it checks each index and size before it touches memory.
 * Threads: only binding writes a global. It loops over tuples or its own copies, which stay put.
 */

#include <Python.h> /* the build asks for the limited API of 3.10, unless Python is free-threaded */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>

#ifdef __GNUC__
#define PREFETCH(address) __builtin_prefetch(address)
#define UNROLLED _Pragma("GCC unroll 4")
#else
#define PREFETCH(address) ((void)(address))
#define UNROLLED
#endif

typedef char needs_64_bits[sizeof(size_t) >= 8 ? 1 : -1]; /* or a size would wrap in malloc */

#define MOST_RANK 8
#define MOST_NAMES 32          /* of the dimensions that a class's fields share */
#define MOST_COLUMNS 1024      /* in a write, which compares each target with each source */
#define MOST_BYTES (1LL << 48) /* so that no product overflows */
#define UNLOCKED_BYTES (1 << 18) /* a copy of so many releases the GIL */
#define THREADED_BYTES (1 << 20) /* and one of so many is left to torch, if that has threads */

/* ---- DLPack 1: the parts that are used here ---- */

enum { DL_INT, DL_UINT, DL_FLOAT, DL_BFLOAT = 4, DL_COMPLEX, DL_BOOL, DL_CODES };

typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_managed, *import_managed;
    int (*describe)(void *tensor, DLTensor *out);
} DLTable;

/* A dtype is known by its kind, a number made of its DLPack code and the log of its size. */
#define SIZES 5
#define KINDS (DL_CODES * SIZES)
#define KIND(code, log_size) ((code) * SIZES + (log_size))
#define SIZE_OF(kind) (1 << (kind) % SIZES)

/* ---- torch, as `bind` has found it ---- */

static struct {
    const DLTable *table;
    PyTypeObject *tensor;
    PyObject *dtypes[KINDS]; /* NULL for a kind that torch lacks */
    PyObject *watchers, *count_threads, *bump, *empty, *storage_offset;
    PyObject *dtype, *requires_grad; /* descriptors, which `get` calls without a lookup */
    descrgetfunc get;
    Py_ssize_t impl_at, keys_at, autograd_at; /* these five are `Places` */
    unsigned long long plain_keys, inference_keys;
} torch;

/* How many of the watchers see the read of a shape, follow a size that is kept, and see calls. */
enum { OF_READS = 1, OF_SIZES = 2, OF_CALLS = 6 };

static struct { PyObject *batch, *batch_size, *data, *init, *plan; } names;

/* The class that typed records extend, and where they have `_data`, `_batch` and `_traits`. */
static struct { PyTypeObject *base; Py_ssize_t slots[3]; } records;

/* The answer no. An error on the way is one too, as the Python path will meet it again. */
static PyObject *decline(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *answer(bool yes) { return yes ? Py_NewRef(Py_True) : decline(); }

/* These two use up the result of a call, which may have failed. */
static bool gives(PyObject *result, PyObject *expected) {
    Py_XDECREF(result);
    return result == expected;
}

static bool gives_below(PyObject *result, long limit) {
    long number = result == Py_False ? 0 : result ? PyLong_AsLong(result) : limit;
    Py_XDECREF(result);
    return number < limit && (number != -1 || !PyErr_Occurred());
}

/* Whether none of the first so many watchers would have to see what the kernel does. One that is
 * off gives 0, and the last of all -1. */
static bool is_unwatched(Py_ssize_t count) {
    for (Py_ssize_t at = 0; torch.table && at < count; at++) {
        PyObject *watcher = PyList_GetItem(torch.watchers, at);
        if (!watcher || !gives_below(PyObject_CallNoArgs(watcher), at < OF_CALLS - 1)) return false;
    }
    return torch.table;
}

static PyObject *is_alone(PyObject *module, PyObject *_) { return answer(is_unwatched(OF_CALLS)); }

/* ---- Tensors ---- */

typedef struct {
    int kind, rank;
    int64_t shape[MOST_RANK];
} Shape;

typedef enum { SPECIAL, ORDINARY, INFERENCE } Nature;

/* Rows that each lie in one piece. A tensor of rank 0 has one. */
typedef struct {
    Shape form;
    char *data;
    int64_t rows, step, bytes; /* the last two are of a row */
    uintptr_t end;             /* of the tensor's last row */
    Nature nature;
} Column;

static inline bool look(PyObject *tensor, DLTensor *seen, Shape *form) {
    if (!Py_IS_TYPE(tensor, torch.tensor) || torch.table->describe(tensor, seen)) return false;
    static const uint8_t logs[32] = {[2] = 1, [4] = 2, [8] = 3, [16] = 4};
    int bits = seen->bits, log_size = logs[bits / 8];
    if (seen->code >= DL_CODES || bits != 8 << log_size || seen->lanes != 1) return false;
    form->kind = KIND(seen->code, log_size);
    if (seen->ndim > MOST_RANK || !torch.dtypes[form->kind]) return false;
    form->rank = seen->ndim;
    for (int dim = 0; dim < MOST_RANK && dim < form->rank; dim++) /* unrolled, not a memcpy */
        form->shape[dim] = seen->shape[dim];
    /* The table gives integers of fewer than 8 bits as those of 8. */
    PyObject *dtype = torch.dtypes[form->kind];
    return log_size || seen->code == DL_BOOL || gives(torch.get(torch.dtype, tensor, NULL), dtype);
}

static uint64_t read_word(PyObject *tensor, Py_ssize_t offset) {
    return *(const uint64_t *)(*(const char **)((const char *)tensor + torch.impl_at) + offset);
}

/* What a tensor is, of which the table tells too little. Any that is not dense and on the CPU is
 * SPECIAL, as is a wrapper, or a negated or conjugated view. */
static Nature nature_of(PyObject *tensor) {
    if (!Py_IS_TYPE(tensor, torch.tensor)) return SPECIAL;
    uint64_t keys = read_word(tensor, torch.keys_at);
    return keys == torch.plain_keys ? ORDINARY : keys == torch.inference_keys ? INFERENCE : SPECIAL;
}

static PyObject *copy_if_plain(PyObject *module, PyObject *data) {
    if (!PyDict_CheckExact(data) || !is_unwatched(OF_SIZES)) return decline();
    PyObject *value, *copy = PyDict_Copy(data);
    for (Py_ssize_t position = 0; copy && PyDict_Next(copy, &position, NULL, &value);)
        if (nature_of(value) == SPECIAL) Py_CLEAR(copy);
    return copy ? copy : decline();
}

static bool multiply(int64_t *product, int64_t factor) {
    bool is_small = (uint64_t)(*product | factor) < 1 << 24;
    if (!is_small && (factor < 0 || (factor && *product > MOST_BYTES / factor))) return false;
    *product *= factor;
    return true;
}

/* A tensor that is not special, if its rows are dense. */
static bool open_plain(PyObject *tensor, Column *column) {
    DLTensor seen;
    Shape *form = &column->form;
    if ((column->nature = nature_of(tensor)) == SPECIAL || !look(tensor, &seen, form)) return false;
    int64_t size = SIZE_OF(form->kind), items = 1;
    for (int dim = form->rank - 1; dim > 0; dim--) {
        /* In an image, even the stride of a size of 1 may say that its channels come last. */
        if ((form->shape[dim] != 1 || form->rank > 2) && seen.strides[dim] != items) return false;
        if (!multiply(&items, form->shape[dim])) return false;
    }
    column->rows = form->rank ? form->shape[0] : 1;
    column->bytes = column->step = items * size;
    if (column->rows > 1) column->step = size;
    if (column->rows > 1 && !multiply(&column->step, seen.strides[0])) return false;
    column->data = seen.data ? seen.data + seen.byte_offset : NULL;
    uintptr_t address = column->end = (uintptr_t)column->data;
    if (!column->rows || !column->bytes) return true;
    column->end += (uintptr_t)(column->rows - 1) * column->step + column->bytes;
    /* Once a storage is freed, as FSDP does, a view's address is just its offset. */
    return address > INT32_MAX ||
           gives_below(PyObject_CallFunctionObjArgs(torch.storage_offset, tensor, NULL),
                       (long)(address / size));
}

/* The same, if it needs no gradient. None does of which autograd has no record. */
static bool open_column(PyObject *tensor, Column *column) {
    if (!open_plain(tensor, column)) return false;
    if (column->form.kind < KIND(DL_FLOAT, 0) || !read_word(tensor, torch.autograd_at)) return true;
    return gives(torch.get(torch.requires_grad, tensor, NULL), Py_False);
}

/* Whether two have one dtype, and the same shape after so many dimensions of each. */
static bool are_alike(const Shape *left, int left_lead, const Shape *right, int right_lead) {
    int rank = left->rank - left_lead;
    if (left->kind != right->kind || rank < 0 || rank != right->rank - right_lead) return false;
    for (int dim = 0; dim < rank; dim++)
        if (left->shape[left_lead + dim] != right->shape[right_lead + dim]) return false;
    return true;
}

static PyObject *sizes_of(const Shape *form) {
    PyObject *sizes = PyTuple_New(form->rank);
    for (int dim = 0; sizes && dim < form->rank; dim++) {
        PyObject *size = PyLong_FromLongLong(form->shape[dim]);
        if (!size || PyTuple_SetItem(sizes, dim, size)) Py_CLEAR(sizes);
    }
    return sizes;
}

/* A new tensor from torch's own allocator; one from the table's could not be resized. `order`
 * keeps the arguments for another of this form. It starts as NULL, and is the caller's to free. */
static PyObject *allocate(const Shape *form, Column *column, PyObject **order) {
    if (!*order) {
        Shape dense = {.rank = form->rank};
        for (int64_t dim = form->rank - 1, items = 1; dim >= 0; dim--) {
            dense.shape[dim] = items;
            if (form->shape[dim] && !multiply(&items, form->shape[dim])) return NULL;
        }
        *order = Py_BuildValue("NNO", sizes_of(form), sizes_of(&dense), torch.dtypes[form->kind]);
    }
    PyObject *tensor = *order ? PyObject_Call(torch.empty, *order, NULL) : NULL;
    if (tensor && open_plain(tensor, column) && are_alike(form, 0, &column->form, 0)) return tensor;
    Py_XDECREF(tensor);
    return NULL;
}

static PyObject *allocate_one(const Shape *form, Column *column) {
    PyObject *order = NULL, *tensor = allocate(form, column, &order);
    Py_XDECREF(order);
    return tensor;
}

/* A small row moves as one or two pieces of constant size, which is quicker than a call. */
#define WITH_PIECE(bytes, loop) \
    if (bytes > 128) { const size_t piece = (size_t)bytes; loop; } \
    else if (bytes >= 64) { const size_t piece = 64; loop; } \
    else if (bytes >= 32) { const size_t piece = 32; loop; } \
    else if (bytes >= 16) { const size_t piece = 16; loop; } \
    else if (bytes >= 8) { const size_t piece = 8; loop; } \
    else if (bytes >= 4) { const size_t piece = 4; loop; } \
    else if (bytes >= 2) { const size_t piece = 2; loop; } \
    else if (bytes) { const size_t piece = 1; loop; }

static inline void copy_row(char *to, const char *from, size_t bytes, size_t piece) {
    memcpy(to, from, piece);
    if (piece > 16 && bytes <= piece + 16) memcpy(to + bytes - 16, from + bytes - 16, 16);
    else if (bytes > piece) memcpy(to + bytes - piece, from + bytes - piece, piece);
}

static void copy_range(char *to, int64_t to_step, const char *from, int64_t from_step,
                       int64_t rows, int64_t bytes) {
    if (to_step == bytes && from_step == bytes) memcpy(to, from, (size_t)(rows * bytes));
    else WITH_PIECE(bytes, for (int64_t at = 0; at < rows; at++)
                               copy_row(to + at * to_step, from + at * from_step, bytes, piece))
}

/* ---- Compiled schemas ---- */

/* What a field must be, as `compile_field` in fields.py packs it. */
typedef struct {
    int64_t kinds; /* a bit for each that it admits; none for a nested record */
    int64_t is_optional;
    int64_t offset; /* in a packed row */
    int64_t rank;   /* after the batch, or ANY */
    int64_t dims[MOST_RANK]; /* a size, ANY, or NAMED less the number of a name */
} Field;
enum { ANY = -1, NAMED = -2 };

typedef struct { const Field *all; Py_ssize_t count; } Fields;

static bool open_fields(PyObject *compiled, Fields *fields) {
    const char *bytes = PyBytes_AsString(compiled);
    if (!bytes || (uintptr_t)bytes % sizeof(int64_t)) return false;
    *fields = (Fields){(const Field *)bytes, PyBytes_Size(compiled) / (Py_ssize_t)sizeof(Field)};
    return true;
}

/* A class's `Plan`, and what its fields so far have settled. */
typedef struct {
    Fields fields;
    PyObject *keys, *names, *classes, *init;
    PyObject *batch; /* which it owns */
    Shape leading;
    int64_t sizes[MOST_NAMES];
    uint32_t settled;    /* a bit for each of those */
    Py_ssize_t in_order; /* how many values came in the places of their fields */
} Check;

static bool begin_check(PyObject *plan, Check *check) {
    check->batch = NULL;
    check->in_order = check->settled = 0;
    if (!plan || !PyTuple_Check(plan) || PyTuple_Size(plan) != 5) return false;
    check->keys = PyTuple_GetItem(plan, 1);
    check->names = PyTuple_GetItem(plan, 2);
    check->classes = PyTuple_GetItem(plan, 3);
    check->init = PyTuple_GetItem(plan, 4);
    Fields *fields = &check->fields;
    return open_fields(PyTuple_GetItem(plan, 0), fields) &&
           PyTuple_Size(check->keys) == fields->count &&
           PyTuple_Size(check->names) == fields->count &&
           PyTuple_Size(check->classes) == fields->count && is_unwatched(OF_READS);
}

static bool take_batch(Check *check, PyObject *sizes) {
    if (!PyTuple_Check(sizes) && !PyList_CheckExact(sizes)) return false;
    check->batch = PySequence_Tuple(sizes);
    if (!check->batch || PyTuple_Size(check->batch) > MOST_RANK) return false;
    check->leading.rank = (int)PyTuple_Size(check->batch);
    for (int dim = 0; dim < check->leading.rank; dim++) {
        PyObject *size = PyTuple_GetItem(check->batch, dim);
        if (!PyLong_CheckExact(size) || (check->leading.shape[dim] = PyLong_AsLongLong(size)) < 0)
            return false;
    }
    return true;
}

/* The batch size that a field implies. One that ends in a 1 is for the Python path to judge. */
static bool imply_batch(Check *check, const Field *field, const Shape *form) {
    int rank = form->rank - (int)field->rank;
    if (rank < 0 || (rank > 1 && form->shape[rank - 1] == 1) || !is_unwatched(OF_SIZES))
        return false;
    check->leading = *form;
    check->leading.rank = rank;
    return (check->batch = sizes_of(&check->leading));
}

static bool fits_tensor(Check *check, const Field *field, PyObject *tensor) {
    DLTensor seen;
    Shape form;
    if (field->rank < ANY || field->rank >= MOST_RANK) return false;
    if (!look(tensor, &seen, &form) || !(field->kinds >> form.kind & 1)) return false;
    if (!check->batch && (field->rank == ANY || !imply_batch(check, field, &form))) return false;
    int lead = check->leading.rank;
    if (field->rank == ANY ? form.rank < lead : form.rank != lead + field->rank) return false;
    for (int dim = 0; dim < lead; dim++)
        if (form.shape[dim] != check->leading.shape[dim]) return false;
    for (int dim = 0; dim < field->rank; dim++) {
        int64_t expected = field->dims[dim], size = form.shape[lead + dim];
        if (expected <= NAMED) {
            if (expected <= NAMED - MOST_NAMES) return false;
            int name = (int)(NAMED - expected);
            if (!(check->settled >> name & 1)) check->sizes[name] = size;
            check->settled |= 1u << name;
            expected = check->sizes[name];
        }
        if (expected != ANY && expected != size) return false;
    }
    return true;
}

/* An ordinary record of just its class has been checked, but for its batch size. */
static bool fits_record(Check *check, PyObject *cls, PyObject *record) {
    if ((PyObject *)Py_TYPE(record) != cls || !check->batch) return false;
    PyObject *batch = PyObject_GetAttr(record, names.batch);
    PyObject *data = batch ? PyObject_GetAttr(record, names.data) : NULL;
    bool fits = data && PyDict_CheckExact(data) &&
                PyObject_RichCompareBool(batch, check->batch, Py_EQ) == 1;
    Py_XDECREF(batch);
    Py_XDECREF(data);
    return fits;
}

/* Whether the values of a dict, which no other thread has, fit the fields of some labels. */
static bool fits_all(Check *check, PyObject *values, PyObject *labels) {
    PyObject *next, *value;
    for (Py_ssize_t at = 0, position = 0; at < check->fields.count; at++) {
        const Field *field = &check->fields.all[at];
        PyObject *label = PyTuple_GetItem(labels, at);
        bool is_next = PyDict_Next(values, &position, &next, &value) && next == label;
        if (!is_next) value = PyDict_GetItemWithError(values, label);
        bool ok = field->is_optional && !PyErr_Occurred();
        if (value && value != Py_None) {
            check->in_order += is_next;
            if (field->kinds) ok = fits_tensor(check, field, value);
            else ok = fits_record(check, PyTuple_GetItem(check->classes, at), value);
        }
        if (!ok) return false;
    }
    return check->batch;
}

static PyObject *fits(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Check check;
    PyObject *data = NULL;
    if (count != 3 || !PyDict_CheckExact(args[1])) return decline();
    bool ok = begin_check(args[0], &check) && take_batch(&check, args[2]) &&
              (data = PyDict_Copy(args[1])) && fits_all(&check, data, check.keys);
    Py_XDECREF(data);
    Py_XDECREF(check.batch);
    return answer(ok);
}

/* Arguments under their keys, in the order of the fields; or NULL if one names no field. */
static PyObject *arrange(const Check *check, PyObject *given) {
    Py_ssize_t left = PyDict_Size(given);
    if (check->names == check->keys && check->in_order == left) return Py_NewRef(given);
    PyObject *data = PyDict_New();
    for (Py_ssize_t at = 0; data && at < check->fields.count; at++) {
        PyObject *value = PyDict_GetItem(given, PyTuple_GetItem(check->names, at));
        left -= value != NULL;
        PyObject *key = PyTuple_GetItem(check->keys, at);
        if (value && value != Py_None && PyDict_SetItem(data, key, value)) Py_CLEAR(data);
    }
    if (left) Py_CLEAR(data);
    return data;
}

/* A record with these values in its three slots, or NULL. */
static PyObject *make_record(PyTypeObject *cls, PyObject *const *state) {
    newfunc make = (newfunc)PyType_GetSlot(&PyBaseObject_Type, Py_tp_new);
    if (make != (newfunc)PyType_GetSlot(cls, Py_tp_new) || !PyType_IsSubtype(cls, records.base))
        return NULL;
    PyObject *nothing = PyTuple_New(0), *record = nothing ? make(cls, nothing, NULL) : NULL;
    Py_XDECREF(nothing);
    for (int at = 0; record && at < 3; at++)
        *(PyObject **)((char *)record + records.slots[at]) = Py_NewRef(state[at]);
    return record;
}

static PyObject *new(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    bool ok = count == 4 && PyType_Check(args[0]);
    PyObject *record = ok ? make_record((PyTypeObject *)args[0], args + 1) : NULL;
    return record ? record : decline();
}

/* What `cls(**values)` would give, or NULL. */
static PyObject *construct(PyObject *cls, PyObject *values) {
    Check check;
    PyObject *plan = PyObject_GetAttr(cls, names.plan), *given = NULL, *data = NULL, *record = NULL;
    bool ok = begin_check(plan, &check) &&
              gives(PyObject_GetAttr(cls, names.init), check.init) && (given = PyDict_Copy(values));
    PyObject *sizes = ok ? PyDict_GetItemWithError(given, names.batch_size) : NULL;
    if (ok && (!sizes || sizes == Py_None || take_batch(&check, sizes)) &&
        !(sizes && PyDict_DelItem(given, names.batch_size)) &&
        fits_all(&check, given, check.names) && (data = arrange(&check, given)))
        record = make_record((PyTypeObject *)cls, (PyObject *[]){data, check.batch, Py_None});
    Py_XDECREF(plan);
    Py_XDECREF(given);
    Py_XDECREF(data);
    Py_XDECREF(check.batch);
    return record;
}

/* The call of a class. It lies on the metaclass, so that Dynamo still finds a Python `__init__`. */
static PyObject *call_class(PyObject *cls, PyObject *args, PyObject *values) {
    PyObject *record = torch.table && values && !PyTuple_Size(args) ? construct(cls, values) : NULL;
    if (record || gives(decline(), NULL)) return record;
    return ((ternaryfunc)PyType_GetSlot(&PyType_Type, Py_tp_call))(cls, args, values);
}

/* ---- Choosing rows ---- */

/* Rows of a table: a range; or a list; or with `lengths`, runs that start at those of a list. */
typedef struct {
    int64_t total, first, step;
    int64_t count, *list, *lengths; /* copies, so that they stay as they were checked */
    Shape form;                     /* what they make of the table's first dimension */
} Choice;

static int64_t *copy_numbers(const Column *column, int64_t *count) {
    *count = column->bytes / (int64_t)sizeof(int64_t);
    if (column->form.kind != KIND(DL_INT, 3) || !column->form.rank) return NULL;
    if (!multiply(count, column->rows)) return NULL;
    int64_t *numbers = malloc((size_t)(*count + 1) * sizeof(int64_t)), bytes = column->bytes;
    if (numbers && *count)
        copy_range((char *)numbers, bytes, column->data, column->step, column->rows, bytes);
    return numbers;
}

static bool choose_marked(const Column *mask, int64_t rows, Choice *choice) {
    if (mask->form.rank != 1 || mask->rows != rows || rows > MOST_BYTES) return false;
    if (!(choice->list = malloc((size_t)(rows + 1) * sizeof(int64_t)))) return false;
    for (int64_t at = 0; at < rows; at++) {
        choice->list[choice->count] = at;
        choice->count += mask->data[at * mask->step] != 0;
    }
    choice->total = choice->count;
    return true;
}

static bool choose_runs(PyObject *lengths, int64_t rows, Choice *choice) {
    Column column;
    int64_t count;
    if (!open_column(lengths, &column) || !(choice->lengths = copy_numbers(&column, &count)) ||
        count != choice->count)
        return false;
    for (int64_t at = 0; at < count; at++) {
        int64_t start = choice->list[at], length = choice->lengths[at];
        if (start < 0 || start > rows || length < 0 || length > rows - start ||
            length > MOST_BYTES - choice->total)
            return false;
        choice->total += length;
    }
    return true;
}

/* `choice` starts as zeros, and its lists are the caller's to free. */
static bool choose(PyObject *index, PyObject *lengths, int64_t rows, Choice *choice) {
    choice->step = 1;
    choice->form.rank = !PyLong_CheckExact(index);
    if (!choice->form.rank && lengths == Py_None) {
        int64_t at = PyLong_AsLongLong(index);
        choice->total = 1;
        choice->first = at < 0 ? at + rows : at;
        return !PyErr_Occurred() && -rows <= at && at < rows;
    }
    if (PySlice_Check(index) && lengths == Py_None) {
        Py_ssize_t start, stop, step;
        if (PySlice_Unpack(index, &start, &stop, &step) || step < 1 || step > INT32_MAX)
            return false;
        choice->total = PySlice_AdjustIndices((Py_ssize_t)rows, &start, &stop, step);
        choice->first = start;
        choice->step = choice->total > 1 ? step : 1;
        return true;
    }
    Column column;
    if (!open_column(index, &column)) return false;
    if (column.form.kind == KIND(DL_BOOL, 0) && lengths == Py_None)
        return choose_marked(&column, rows, choice);
    if (!(choice->list = copy_numbers(&column, &choice->count))) return false;
    if (lengths != Py_None) return choose_runs(lengths, rows, choice);
    for (int64_t *at = choice->list; at < choice->list + choice->count; at++) {
        if (*at < -rows || *at >= rows) return false;
        if (*at < 0) *at += rows;
    }
    choice->total = choice->count;
    choice->form = column.form;
    return true;
}

/* ---- Moving rows ---- */

#define BLOCK 32 /* how many packed rows go through all their fields together, in the cache */
#define AHEAD 16 /* how many other rows ahead memory is asked for */

/* Whether to copy so many bytes into one tensor. torch's threads, if it has any, are quicker. */
static bool is_worthwhile(int64_t bytes) {
    return bytes < THREADED_BYTES || gives_below(PyObject_CallNoArgs(torch.count_threads), 2);
}

static PyThreadState *unlock(int64_t bytes) {
    return bytes >= UNLOCKED_BYTES ? PyEval_SaveThread() : NULL;
}

static void relock(PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread);
}

/* Between some rows of a table's column, from `first` on, and those of a batch from `done` on. */
static void move_range(const Column *table, int64_t first, int64_t step, const Column *batch,
                       int64_t done, int64_t rows, bool writing) {
    if (!rows || !table->bytes) return;
    char *stored = table->data + first * table->step, *given = batch->data + done * batch->step;
    if (writing) copy_range(stored, step * table->step, given, batch->step, rows, table->bytes);
    else copy_range(given, batch->step, stored, step * table->step, rows, table->bytes);
}

static void move_listed(const Column *table, const int64_t *list, const Column *batch,
                        int64_t done, int64_t rows, bool writing, bool prefetching) {
    if (!table->bytes) return;
    char *stored = table->data, *given = batch->data + done * batch->step;
    const int64_t step = table->step, given_step = batch->step, bytes = table->bytes;
    WITH_PIECE(bytes, UNROLLED for (int64_t at = 0; at < rows; at++) {
        if (prefetching && at + AHEAD < rows) {
            PREFETCH(stored + list[at + AHEAD] * step);
            if (piece >= 8) PREFETCH(stored + list[at + AHEAD] * step + bytes - 1);
        }
        if (writing) copy_row(stored + list[at] * step, given + at * given_step, bytes, piece);
        else copy_row(given + at * given_step, stored + list[at] * step, bytes, piece);
    })
}

/* Columns of one length, some of their rows, and a batch of so many rows for each. */
typedef struct {
    Py_ssize_t width;
    Column *table, *batch;
    Choice choice;
    const char *row; /* of packed rows, the first */
    int64_t row_bytes;
} Move;

/* Ask for a column's share of some listed, packed rows, which arrive while it is worked on. */
static void prefetch_share(const Move *move, Py_ssize_t column, int64_t first, int64_t end) {
    if (!move->row || move->choice.lengths || move->row_bytes > 512) return;
    for (int64_t at = first + column; at < end && at < move->choice.count; at += move->width) {
        const char *row = move->row + move->choice.list[at] * move->table->step;
        for (int64_t line = 0; line < move->row_bytes; line += 64) PREFETCH(row + line);
        PREFETCH(row + move->row_bytes - 1);
    }
}

/* Columns that are not packed may overlap, so each is finished before the next, as in torch. */
static void run_move(const Move *move, int64_t bytes, bool writing) {
    const Choice *choice = &move->choice;
    PyThreadState *thread = unlock(bytes);
    const int64_t *lengths = choice->lengths;
    bool packed = move->row && !lengths;
    for (int64_t done = 0, rows; (rows = choice->total - done); done += rows) {
        if (packed && rows > BLOCK) rows = BLOCK;
        int64_t first = choice->first + done * choice->step, *list = choice->list;
        for (Py_ssize_t at = 0; at < move->width; at++) {
            const Column *table = &move->table[at], *batch = &move->batch[at];
            prefetch_share(move, at, done + rows, done + rows + BLOCK);
            if (!list) move_range(table, first, choice->step, batch, done, rows, writing);
            else if (!lengths) move_listed(table, list + done, batch, done, rows, writing, !packed);
            else for (int64_t run = 0, past = 0; run < choice->count; past += lengths[run++])
                move_range(table, list[run], 1, batch, past, lengths[run], writing);
        }
    }
    relock(thread);
}

/* ---- Gathering and scattering ---- */

/* The fields of packed rows, which lie in one buffer. */
static bool open_packed(PyObject *tensor, const Fields *fields, Move *move) {
    Column buffer;
    if (!open_column(tensor, &buffer) || buffer.form.rank != 2 || !buffer.data) return false;
    move->row = buffer.data;
    for (Py_ssize_t at = 0; at < fields->count; at++) {
        const Field field = fields->all[at];
        Column *column = &move->table[at];
        int kind = field.kinds > 0 ? ilogb((double)field.kinds) : KINDS;
        if (kind >= KINDS || !torch.dtypes[kind] || (uint64_t)field.rank >= MOST_RANK) return false;
        *column = buffer;
        column->form.kind = kind;
        column->form.rank = 1 + (int)field.rank;
        column->bytes = SIZE_OF(kind);
        for (int dim = 0; dim < field.rank; dim++) {
            column->form.shape[1 + dim] = field.dims[dim];
            if (!multiply(&column->bytes, field.dims[dim])) return false;
        }
        if (field.offset < 0 || field.offset > buffer.bytes - column->bytes) return false;
        column->data += field.offset;
    }
    return true;
}

/* From the arguments that `gather` and `scatter` share. `move` starts as zeros. It gives the
 * bytes to copy, or -1. */
static int64_t begin_move(PyObject *const *args, Move *move) {
    PyObject *tensors = args[0], *compiled = args[1];
    Fields fields = {0};
    bool is_packed = compiled != Py_None;
    if (!PyTuple_CheckExact(tensors) || !PyTuple_Size(tensors)) return -1;
    if (!is_unwatched(OF_CALLS) || (is_packed && !open_fields(compiled, &fields))) return -1;
    move->width = is_packed ? fields.count : PyTuple_Size(tensors);
    if (!move->width || !(move->table = malloc(2 * move->width * sizeof(Column)))) return -1;
    move->batch = move->table + move->width;
    if (is_packed && !open_packed(PyTuple_GetItem(tensors, 0), &fields, move)) return -1;
    int64_t widest = 0;
    for (Py_ssize_t at = 0; at < move->width; at++) {
        Column *column = &move->table[at];
        if (!is_packed && !open_column(PyTuple_GetItem(tensors, at), column)) return -1;
        if (!column->form.rank || column->rows != move->table->rows) return -1;
        if ((move->row_bytes += column->bytes) > MOST_BYTES) return -1;
        if (column->bytes > widest) widest = column->bytes;
    }
    if (!choose(args[2], args[3], move->table->rows, &move->choice)) return -1;
    int64_t rows = move->choice.total, bytes = move->row_bytes;
    if (move->choice.form.rank == 1) move->choice.form.shape[0] = rows;
    if (move->choice.lengths && widest < 64) widest = 0; /* torch would first need an index */
    return multiply(&bytes, rows) && is_worthwhile(widest * rows) ? bytes : -1;
}

static void end_move(Move *move) {
    free(move->table);
    free(move->choice.list);
    free(move->choice.lengths);
}

/* Bind the keys of a dict, in turn, to new tensors for the chosen rows of each column. */
static bool allocate_batch(Move *move, PyObject *copies) {
    PyObject *key, *order = NULL;
    Py_ssize_t at = 0, position = 0;
    for (; at < move->width && PyDict_Next(copies, &position, &key, NULL); at++) {
        const Column *table = &move->table[at];
        Shape form = move->choice.form;
        if (form.rank + table->form.rank - 1 > MOST_RANK) break;
        form.kind = table->form.kind;
        for (int dim = 1; dim < table->form.rank; dim++)
            form.shape[form.rank++] = table->form.shape[dim];
        if (at && !are_alike(&form, 0, &move->batch[at - 1].form, 0)) Py_CLEAR(order);
        prefetch_share(move, at, 0, 4 * BLOCK);
        PyObject *copy = allocate(&form, &move->batch[at], &order);
        move->batch[at].step = table->bytes;
        bool is_bound = copy && !PyDict_SetItem(copies, key, copy);
        Py_XDECREF(copy);
        if (!is_bound) break;
    }
    Py_XDECREF(order);
    return at == move->width;
}

static PyObject *gather(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Move move = {0};
    int64_t bytes = count == 5 && PyDict_CheckExact(args[4]) ? begin_move(args, &move) : -1;
    PyObject *copies = bytes >= 0 && move.choice.form.rank ? PyDict_Copy(args[4]) : NULL;
    if (copies && allocate_batch(&move, copies)) run_move(&move, bytes, false);
    else Py_CLEAR(copies);
    end_move(&move);
    return copies ? copies : decline();
}

/* Whether the sources are just the chosen rows, and lie apart from every target. */
static bool open_sources(PyObject *sources, Move *move) {
    int lead = move->choice.form.rank;
    if (lead > 1 || !PyTuple_CheckExact(sources) || PyTuple_Size(sources) != move->width)
        return false;
    for (const Column *target = move->table; !lead && target < move->batch; target++)
        PREFETCH(target->data + move->choice.first * target->step);
    for (Py_ssize_t at = 0; at < move->width; at++) {
        Column *target = &move->table[at], *source = &move->batch[at];
        if (!open_column(PyTuple_GetItem(sources, at), source) || target->step < target->bytes ||
            target->nature != ORDINARY || !are_alike(&target->form, 1, &source->form, lead))
            return false;
        if (!lead) { /* its first dimension is then one of the row's */
            if (source->step != source->bytes) return false;
            source->rows = 1;
            source->step = source->bytes = target->bytes;
        }
        if (source->rows != move->choice.total) return false;
    }
    for (const Column *target = move->table; target < move->batch; target++)
        for (const Column *source = move->batch; source < move->batch + move->width; source++)
            if ((uintptr_t)source->data < target->end && (uintptr_t)target->data < source->end)
                return false;
    return true;
}

static PyObject *scatter(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Move move = {0};
    int64_t bytes = count == 5 ? begin_move(args, &move) : -1;
    bool ok = bytes > 0 && move.width <= MOST_COLUMNS && open_sources(args[4], &move) &&
              gives(PyObject_CallFunctionObjArgs(torch.bump, args[0], NULL), Py_None);
    if (ok) run_move(&move, bytes, true);
    end_move(&move);
    return answer(ok);
}

/* ---- Joining ---- */

/* The form of the join of some tensors, and its bytes, or -1. */
static int64_t open_parts(PyObject *tensors, bool stacking, Column *parts, Shape *whole) {
    int64_t rows = 0, bytes = 0, count = PyTuple_Size(tensors);
    for (Column *part = parts; part < parts + count; part++) {
        if (!open_column(PyTuple_GetItem(tensors, part - parts), part)) return -1;
        if (part == parts) *whole = part->form;
        if (!are_alike(whole, !stacking, &part->form, !stacking)) return -1;
        int64_t own = part->bytes;
        if (!multiply(&own, part->rows) || (bytes += own) > MOST_BYTES || !own) return -1;
        PREFETCH(part->data);
        rows += part->rows;
    }
    if (stacking && whole->rank == MOST_RANK) return -1;
    if (stacking) memmove(whole->shape + 1, whole->shape, whole->rank++ * sizeof(int64_t));
    whole->shape[0] = stacking ? count : rows;
    return bytes;
}

static PyObject *join(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_CheckExact(args[0]) || !is_unwatched(OF_CALLS)) return decline();
    Py_ssize_t size = PyTuple_Size(args[0]);
    Column joined, *parts = size ? malloc((size_t)size * sizeof(Column)) : NULL;
    Shape whole = {0};
    int64_t bytes = parts ? open_parts(args[0], args[1] == Py_True, parts, &whole) : -1;
    PyObject *tensor = bytes > 0 && is_worthwhile(bytes) ? allocate_one(&whole, &joined) : NULL;
    if (tensor) {
        PyThreadState *thread = unlock(bytes);
        for (const Column *part = parts; part < parts + size; part++) {
            copy_range(joined.data, part->bytes, part->data, part->step, part->rows, part->bytes);
            joined.data += part->rows * part->bytes;
        }
        relock(thread);
    }
    free(parts);
    return tensor ? tensor : decline();
}

/* Four planes of bytes, as pixels of four channels. */
static void weave(char *to, const char *from, int64_t size) {
    for (int64_t at = 0; at < size; at++)
        for (int plane = 0; plane < 4; plane++) to[4 * at + plane] = from[plane * size + at];
}

static PyObject *interleave(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Column from, to;
    if (count != 1 || !is_unwatched(OF_CALLS) || !open_column(args[0], &from) || !from.bytes ||
        from.form.rank != 3 || from.form.shape[1] != 4 || SIZE_OF(from.form.kind) != 1)
        return decline();
    int64_t size = from.bytes / 4;
    PyObject *woven = allocate_one(&(Shape){from.form.kind, 3, {from.rows, size, 4}}, &to);
    if (!woven) return decline();
    PyThreadState *thread = unlock(from.rows * from.bytes);
    for (int64_t row = 0; row < from.rows; row++)
        weave(to.data + row * to.step, from.data + row * from.step, size);
    relock(thread);
    return woven;
}

/* ---- The sum tree ---- */

/* The arithmetic is that of `WeightTree`, step for step, so that both draw the same places. */
#define FAN 16
#define MOST_LEVELS 16

typedef struct { double *nodes; int64_t count; } Level;

static bool open_level(PyObject *tensor, Level *level) {
    Column column;
    if (!open_column(tensor, &column) || column.form.kind != KIND(DL_FLOAT, 3) ||
        column.form.rank != 1 || column.step != sizeof(double) ||
        (uintptr_t)column.data % sizeof(double))
        return false;
    *level = (Level){(double *)column.data, column.rows};
    return true;
}

/* The number of levels, from the weights up to the root, or 0. */
static int open_tree(PyObject *tensors, Level *levels) {
    Py_ssize_t height = PyTuple_CheckExact(tensors) ? PyTuple_Size(tensors) : 0;
    if (height < 2 || height > MOST_LEVELS) return 0;
    for (int at = 0; at < height; at++) {
        if (!open_level(PyTuple_GetItem(tensors, at), &levels[at]) || !levels[at].count) return 0;
        if (at && (levels[at - 1].count % FAN || levels[at - 1].count / FAN > levels[at].count))
            return 0;
    }
    return (int)height;
}

static void prefetch_node(const Level *children, int64_t node) {
    for (int child = 0; node < children->count / FAN && child <= FAN; child += FAN / 2)
        PREFETCH(children->nodes + node * FAN + child);
}

static void refresh_node(const Level *sums, const Level *leasts, int64_t node) {
    const double *weights = sums[-1].nodes + node * FAN, *lows = leasts[-1].nodes + node * FAN;
    double sum = 0, least = INFINITY;
    for (int child = 0; child < FAN; child++) {
        double low = lows[child] > 0 ? lows[child] : INFINITY;
        sum += weights[child];
        least = low < least ? low : least;
    }
    sums->nodes[node] = sum;
    leasts->nodes[node] = least;
}

static PyObject *set_weights(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Level sums[MOST_LEVELS], leasts[MOST_LEVELS], weights;
    Choice choice = {0};
    int height = count == 4 && is_unwatched(OF_CALLS) ? open_tree(args[0], sums) : 0;
    bool ok = height && open_tree(args[1], leasts) == height && open_level(args[3], &weights) &&
              choose(args[2], Py_None, sums->count, &choice) && choice.list &&
              choice.count == weights.count;
    for (int at = 0; ok && at < height; at++) ok = sums[at].count == leasts[at].count;
    if (ok) {
        int64_t *nodes = choice.list;
        PyThreadState *thread = unlock(choice.count * FAN * (int64_t)sizeof(double));
        for (int64_t at = 0; at < choice.count; at++) prefetch_node(sums, nodes[at] / FAN);
        for (int64_t at = 0; at < choice.count; at++) sums->nodes[nodes[at]] = weights.nodes[at];
        for (int level = 1; level < height; level++) {
            int64_t all = sums[level - 1].count / FAN;
            for (int64_t at = 0; at < choice.count && at < all; at++) {
                nodes[at] = choice.count < all ? nodes[at] / FAN : at;
                refresh_node(&sums[level], &leasts[level], nodes[at]);
            }
        }
        relock(thread);
    }
    free(choice.list);
    return answer(ok);
}

/* The child in whose share a point lies. What is left of the point is then within that share. */
static int pick_child(const double *weights, double *point) {
    double before[FAN], sum = 0;
    int picked = 0;
    for (int child = 0; child < FAN; child++) {
        before[child] = sum;
        sum += weights[child];
    }
    if (*point >= sum) *point = nextafter(sum, 0); /* rounding has overshot */
    for (int child = 1; child < FAN; child++) picked += before[child] <= *point;
    *point -= before[picked];
    return picked;
}

/* A level at a time for all points, so that they wait for memory together. */
static bool descend(const Level *sums, int height, double *points, int64_t *nodes, int64_t count) {
    for (int level = height - 2; level >= 0; level--) {
        for (int64_t at = 0; at < count; at++) {
            int64_t node = level == height - 2 ? 0 : nodes[at];
            if (node >= sums[level].count / FAN) return false;
            nodes[at] = node * FAN + pick_child(sums[level].nodes + node * FAN, points + at);
            if (level) prefetch_node(&sums[level - 1], nodes[at]);
        }
    }
    return true;
}

static PyObject *draw(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Level sums[MOST_LEVELS], fractions;
    Column places;
    int height = count == 2 && is_unwatched(OF_CALLS) ? open_tree(args[0], sums) : 0;
    if (!height || !open_level(args[1], &fractions)) return decline();
    PyObject *tensor = allocate_one(&(Shape){KIND(DL_INT, 3), 1, {fractions.count}}, &places);
    double *points = tensor ? malloc((size_t)(fractions.count + 1) * sizeof(double)) : NULL;
    PyThreadState *thread = unlock(fractions.count * FAN * (int64_t)sizeof(double));
    for (int64_t at = 0; points && at < fractions.count; at++)
        points[at] = fractions.nodes[at] * sums[height - 1].nodes[0];
    bool ok = points && descend(sums, height, points, (int64_t *)places.data, fractions.count);
    relock(thread);
    free(points);
    if (!ok) Py_CLEAR(tensor);
    return tensor ? tensor : decline();
}

/* ---- The module ---- */

static PyObject *bind_torch(PyObject *module, PyObject *args) {
    PyObject *capsule, *dtypes;
    PyTypeObject *getter = &PyGetSetDescr_Type;
    if (torch.table) Py_RETURN_TRUE;
    if (!PyArg_ParseTuple(args, "O!OO!OOOOOO!O!(nnnKK)(UUUUU)", &PyType_Type, &torch.tensor,
                          &capsule, &PyTuple_Type, &dtypes, &torch.watchers, &torch.count_threads,
                          &torch.bump, &torch.empty, &torch.storage_offset, getter, &torch.dtype,
                          getter, &torch.requires_grad, &torch.impl_at, &torch.keys_at,
                          &torch.autograd_at, &torch.plain_keys, &torch.inference_keys,
                          &names.batch, &names.batch_size, &names.data, &names.init, &names.plan))
        return decline();
    Py_INCREF(args); /* for good */
    const DLTable *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    while (table && table->major > 1) table = table->older;
    if (!table || table->major != 1 || !table->describe) return decline();
    for (int kind = 0; kind < KINDS && kind < PyTuple_Size(dtypes); kind++)
        if ((torch.dtypes[kind] = PyTuple_GetItem(dtypes, kind)) == Py_None) torch.dtypes[kind] = 0;
    torch.get = (descrgetfunc)PyType_GetSlot(getter, Py_tp_descr_get);
    torch.table = table;
    Py_RETURN_TRUE;
}

static PyObject *bind_records(PyObject *module, PyObject *base) {
    const char *slots[] = {"_data", "_batch", "_traits"};
    int found = 0;
    PyTypeObject *type = PyType_Check(base) && !records.base ? (PyTypeObject *)base : NULL;
    for (; type; type = PyType_GetSlot(type, Py_tp_base))
        for (PyMemberDef *each = PyType_GetSlot(type, Py_tp_members); each && each->name; each++)
            for (int at = 0; at < 3; at++)
                if (!strcmp(each->name, slots[at])) records.slots[at] = each->offset, found++;
    if (found == 3) records.base = (PyTypeObject *)Py_NewRef(base);
    return answer(found == 3);
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

static PyMethodDef functions[] = {
    {"bind", bind_torch, METH_VARARGS, NULL}, {"bind_records", bind_records, METH_O, NULL},
    {"is_alone", is_alone, METH_NOARGS, NULL}, {"copy_if_plain", copy_if_plain, METH_O, NULL},
    FAST(fits), FAST(new), FAST(gather), FAST(scatter), FAST(join), FAST(interleave),
    FAST(set_weights), FAST(draw), {NULL, NULL, 0, NULL},
};

static PyType_Slot constructing_slots[] = {{Py_tp_call, call_class}, {0, NULL}};
static PyType_Spec constructing = {
    "typedtd._base.kernel.native.Constructing", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    constructing_slots,
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "typedtd._base.kernel.native", NULL, -1, functions,
};

PyMODINIT_FUNC PyInit_native(void) {
    PyObject *metaclass = PyType_FromSpecWithBases(&constructing, (PyObject *)&PyType_Type);
    PyObject *module = metaclass ? PyModule_Create(&definition) : NULL;
    bool ok = module && !PyModule_AddObjectRef(module, "Constructing", metaclass);
#ifdef Py_GIL_DISABLED
    ok = ok && !PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    Py_XDECREF(metaclass);
    if (!ok) Py_CLEAR(module);
    return module;
}
