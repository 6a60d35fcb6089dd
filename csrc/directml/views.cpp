// torch-directml keeps a view at an offset as a copy, and says that every offset is 0. Here a view gets a window on its
// base's memory, which torch-directml's kernels bind as they would any other.
#include "views.h"

#include <stdlib.h>

#include "../export.h"

namespace {

constexpr int kMostAxes = 64;  // as in torch
constexpr int32_t kNotImplemented = 0x80004001;

bool ready;  // whether tensors report their offsets yet

// What the views of one allocation share, so that they all follow when it is exchanged for a larger one.
struct Handle {
  uint32_t references;
  Memory* allocation;
  uint64_t capacity, size;  // the allocation's bytes, which are whole words, and those that were asked for
};

struct Window : Memory {
  uint32_t references;
  Handle* handle;
  uint64_t offset, size;

  bool is_whole() const { return !offset && size >= handle->size; }

  static int32_t query_interface(Window*, const void*, void** out) { return *out = nullptr, kNoInterface; }
  static uint32_t add_ref(Window* self) { return __atomic_add_fetch(&self->references, 1, __ATOMIC_RELAXED); }
  static uint32_t release(Window* self) {
    if (uint32_t left = __atomic_sub_fetch(&self->references, 1, __ATOMIC_ACQ_REL)) return left;
    if (!__atomic_sub_fetch(&self->handle->references, 1, __ATOMIC_ACQ_REL))
      call<uint32_t>(self->handle->allocation, IUnknown::Release), free(self->handle);
    free(self);
    return 0;
  }
  // From the aligned offset before the first element. Only our strided shaders get a window that starts elsewhere.
  template <Slot slot> static int32_t range(Window* self, void** resource, uint64_t* offset, uint64_t* size) {
    int32_t result = call<int32_t>(self->handle->allocation, slot, resource, offset, size);
    uint64_t skipped = self->offset % kAlignment;
    *offset += self->offset - skipped, *size = (skipped + self->size + 3) / 4 * 4;
    return result;
  }
  // An allocation moves to and from the host only as a whole.
  template <Slot slot> static int32_t transfer(Window* self, void* a, void* b, void* c, void* d) {
    return self->is_whole() ? call<int32_t>(self->handle->allocation, slot, a, b, c, d) : kNotImplemented;
  }
};

void* const window_methods[] = {(void*)Window::query_interface,
                                (void*)Window::add_ref,
                                (void*)Window::release,
                                (void*)Window::range<Memory::Slot::GetBuffer>,
                                (void*)Window::range<Memory::Slot::GetCopySource>,
                                (void*)Window::range<Memory::Slot::GetCopyTarget>,
                                (void*)Window::transfer<Memory::Slot::Upload>,
                                (void*)Window::transfer<Memory::Slot::Download>};

Window* window_of(const Tensor* tensor) {
  Memory* memory = __atomic_load_n(&tensor->core->memory, __ATOMIC_ACQUIRE);
  return memory && memory->methods == window_methods ? (Window*)memory : nullptr;
}

uint64_t size_of(Memory* memory) {
  void* resource = nullptr;
  uint64_t offset, size = 0;
  if (memory) call<int32_t>(memory, Memory::Slot::GetBuffer, &resource, &offset, &size);
  if (resource) call<uint32_t>(resource, IUnknown::Release);
  return size;
}

// The bytes from the first element to the end of the last, or more than any allocation has if a number is bad.
uint64_t span_of(const Vector<int64_t>& sizes, const Vector<int64_t>& strides, int64_t item_size) {
  uint64_t last = 0, count = 1, step;
  bool bad = sizes.size() != strides.size();
  for (int64_t i = 0; i < sizes.size() && !bad; ++i) {
    bad = sizes[i] < 0 || strides[i] < 0 || __builtin_mul_overflow(count, sizes[i], &count) || count >> 63;
    if (sizes[i] > 1) bad |= __builtin_mul_overflow(sizes[i] - 1, strides[i], &step) || step >> 48, last += step;
  }
  return bad ? uint64_t{1} << 62 : count ? (last + 1) * item_size : 0;
}

// A tensor that is alone in its allocation has no handle, and gets one here. Null if it has no memory.
Handle* handle_of(const Tensor* tensor) {
  Core* core = tensor->core;
  Memory* memory = __atomic_load_n(&core->memory, __ATOMIC_ACQUIRE);
  if (!memory || memory->methods == window_methods) return memory ? ((Window*)memory)->handle : nullptr;
  uint64_t capacity = size_of(memory), span = span_of(core->sizes, core->strides, core->item_size);
  auto* handle = (Handle*)malloc(sizeof(Handle));
  auto* window = (Window*)malloc(sizeof(Window));
  *handle = {1, memory, capacity, capacity - span < 4 ? span : capacity};  // it takes over the core's reference
  *window = {{window_methods}, 1, handle, 0, span};
  if (__atomic_compare_exchange_n(&core->memory, &memory, window, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
    return handle;
  return free(handle), free(window), handle_of(tensor);  // another thread was first
}

// Puts the core's first element `offset` bytes into the allocation.
void place(Core* core, Handle* handle, uint64_t offset) {
  if (!handle) return;
  __atomic_add_fetch(&handle->references, 1, __ATOMIC_RELAXED);
  auto* window = (Window*)malloc(sizeof(Window));
  *window = {{window_methods}, 1, handle, offset, span_of(core->sizes, core->strides, core->item_size)};
  if (Memory* old = __atomic_exchange_n(&core->memory, window, __ATOMIC_ACQ_REL))
    call<uint32_t>(old, IUnknown::Release);
}

struct Numbers : Vector<int64_t> {
  int64_t room[kMostAxes];

  explicit Numbers(int64_t count) : Vector{room, room + count, room + count} {}
  explicit Numbers(const Value& list) : Numbers(list.list->items.size()) {
    for (int64_t i = 0; i < size(); ++i) room[i] = list.list->items[i].number;
  }
};

bool are_numbers(const Value& list) {
  for (const Value& item : list.list->items)
    if (item.tag != Value::kInt) return false;
  return list.list->items.size() <= kMostAxes;
}

Tensor* make_view(Tensor* base, const Vector<int64_t>& sizes, const Vector<int64_t>& strides, uint64_t offset) {
  if (!ready || !base->is_directml()) return nullptr;
  Handle* handle = handle_of(base);
  uint64_t span = span_of(sizes, strides, base->core->item_size);
  Core* core;
  if ((span && offset + span > (handle ? handle->capacity : 0)) ||
      call<int32_t>(base->core, Core::Slot::Clone, &core) < 0)
    return nullptr;
  call<int32_t>(core, Core::Slot::SetGeometry, &sizes, &strides);
  place(core, handle, offset);
  Tensor* view = torch.shallow_copy(base);  // an inference tensor if the base is one
  call<uint32_t>(view->core, IUnknown::Release);
  view->core = core;
  return view;
}

// Replaces a -1 by what is left of `count`, and says whether the sizes multiply to it.
bool infer_size(Numbers& sizes, int64_t count) {
  int64_t known = 1, *unknown = nullptr;
  for (int64_t& size : sizes) {
    if (size == -1 && !unknown) unknown = &size;
    else if (size < 0 || __builtin_mul_overflow(known, size, &known)) return false;
  }
  if (unknown && known) known *= * unknown = count / known;
  return known == count && (!unknown || *unknown >= 0);
}

// The strides that give the core's elements these sizes, if it can be done without a copy.
bool infer_strides(const Core& core, const Numbers& sizes, Numbers& strides) {
  int64_t axis = core.sizes.size() - 1, run = 1, stride = axis < 0 || !core.count ? 1 : core.strides[axis];
  for (int64_t i = sizes.size() - 1; i >= 0; --i) {
    // `run` elements, `stride` apart, are yet to be given out. It grows by each old axis that continues it.
    for (; core.count && run % sizes[i]; run *= core.sizes[axis--]) {
      if (core.sizes[axis] == 1) continue;
      if (run == 1) stride = core.strides[axis];
      else if (core.strides[axis] != run * stride) return false;
    }
    strides[i] = stride;
    if (sizes[i]) stride *= sizes[i], run /= sizes[i];
  }
  return true;
}

// Whether the elements lie side by side when the axes are taken in this order, the fastest first.
bool is_packed(const Core& core, auto axis_at) {
  for (int64_t i = 0, stride = 1; i < core.sizes.size(); ++i) {
    int64_t axis = axis_at(i);
    if (core.sizes[axis] != 1 && core.strides[axis] != stride) return false;
    stride *= core.sizes[axis];
  }
  return true;
}

// These replace methods of torch-directml's tensors, which ignore the offset and the memory format.

bool is_contiguous(const Tensor* tensor, MemoryFormat format) {
  const Core& core = *tensor->core;
  int64_t rank = core.sizes.size();
  if (format < kChannelsLast) return !core.count || is_packed(core, [&](int64_t i) { return rank - 1 - i; });
  return rank == (format == kChannelsLast ? 4 : 5) && is_packed(core, [&](int64_t i) {
           return i == 0 ? 1 : i == rank - 1 ? 0 : rank - i;
         });
}

bool has_strides_like(const Tensor* tensor, MemoryFormat format) {
  return format >= kChannelsLast && is_contiguous(tensor, format) && !is_contiguous(tensor, kContiguous);
}

bool is_dense(const Tensor* tensor) {
  const Core& core = *tensor->core;
  for (int64_t stride = 1, before = 0; stride < core.count;) {
    if (stride == before) return false;
    before = stride;
    for (int64_t i = 0; i < core.sizes.size() && stride == before; ++i)
      if (core.strides[i] == stride) stride *= core.sizes[i];
  }
  return true;
}

int64_t storage_offset(const Tensor* tensor) { return offset_of(tensor) / tensor->core->item_size; }

void* symbolic_storage_offset(void* first, void* second) {
  auto* result = (int64_t*)(kWindows ? second : first);
  *result = storage_offset((Tensor*)(kWindows ? first : second));
  return result;
}

}  // namespace

Memory* allocation_of(const Tensor* tensor) {
  Memory* memory = __atomic_load_n(&tensor->core->memory, __ATOMIC_ACQUIRE);
  return memory && memory->methods == window_methods ? ((Window*)memory)->handle->allocation : memory;
}

uint64_t offset_of(const Tensor* tensor) { return window_of(tensor) ? window_of(tensor)->offset : 0; }

bool is_partial(const Tensor* tensor) { return window_of(tensor) && !window_of(tensor)->is_whole(); }

Tensor* empty_view(Tensor* tensor) {
  Numbers sizes(1), strides(1);
  sizes[0] = 0, strides[0] = 1;
  return make_view(tensor, sizes, strides, 0);
}

EXPORT Tensor* dml_alias(const Value* arguments) {
  Tensor* base = arguments[0].tensor;
  return make_view(base, base->core->sizes, base->core->strides, offset_of(base));
}

EXPORT Tensor* dml_view(const Value* arguments) {
  if (!are_numbers(arguments[1])) return nullptr;
  Tensor* base = arguments[0].tensor;
  Numbers sizes(arguments[1]), strides(sizes.size());
  if (!infer_size(sizes, base->core->count) || !infer_strides(*base->core, sizes, strides)) return nullptr;
  return make_view(base, sizes, strides, offset_of(base));
}

EXPORT Tensor* dml_reshape_alias(const Value* arguments) {
  if (!are_numbers(arguments[1]) || !are_numbers(arguments[2])) return nullptr;
  return make_view(arguments[0].tensor, Numbers(arguments[1]), Numbers(arguments[2]), offset_of(arguments[0].tensor));
}

EXPORT Tensor* dml_as_strided(const Value* arguments) {
  const Value& offset = arguments[3];
  if (offset.tag == Value::kNone) return dml_reshape_alias(arguments);
  if (offset.tag != Value::kInt || offset.number >> 48 || !are_numbers(arguments[1]) || !are_numbers(arguments[2]))
    return nullptr;
  Tensor* base = arguments[0].tensor;
  return make_view(base, Numbers(arguments[1]), Numbers(arguments[2]), offset.number * base->core->item_size);
}

// For any dtype but float32, torch-directml's empty() dispatches a cast, which its empty_strided() does not.
EXPORT Tensor* dml_empty(const Value* arguments) {
  if (arguments[1].tag != Value::kInt || arguments[1].number == Tensor::kFloat32 || !are_numbers(arguments[0]))
    return nullptr;
  Numbers sizes(arguments[0]), strides(sizes.size());
  for (int64_t i = sizes.size() - 1, stride = 1; i >= 0; --i) strides[i] = stride, stride *= sizes[i] ? sizes[i] : 1;
  return torch.allocate(sizes.size(), sizes.first, strides.first, arguments[1].number, arguments[3].number >> 8);
}

// With any tensor. The first call gives the entries that the second writes to, which Python makes writable in between.
EXPORT void** dml_first_replaced_method(const Tensor* tensor) { return tensor->methods + Tensor::kIsContiguous; }
EXPORT void** dml_last_replaced_method(const Tensor* tensor) { return tensor->methods + Tensor::kSymbolicOffset; }

EXPORT void dml_replace_methods(const Tensor* tensor) {
  void** methods = tensor->methods;
  methods[Tensor::kIsContiguous] = (void*)is_contiguous;
  methods[Tensor::kHasStridesLike] = (void*)has_strides_like;
  methods[Tensor::kIsDense] = (void*)is_dense;
  methods[Tensor::kOffset] = (void*)storage_offset;
  methods[Tensor::kSymbolicOffset] = (void*)symbolic_storage_offset;
  ready = true;
}

EXPORT Memory* dml_allocation(const Tensor* tensor) { return allocation_of(tensor); }
EXPORT int32_t dml_is_partial(const Tensor* tensor) { return is_partial(tensor); }
EXPORT uint64_t dml_capacity(const Tensor* tensor) { return size_of(allocation_of(tensor)); }
EXPORT uint64_t dml_size(const Tensor* tensor) { return handle_of(tensor) ? handle_of(tensor)->size : 0; }

// The tensor, with all its views, takes the other's allocation, and the other takes the old one.
EXPORT void dml_exchange(const Tensor* tensor, const Tensor* other) {
  Handle *ours = handle_of(tensor), *theirs = handle_of(other);
  if (!ours) return place(tensor->core, theirs, 0);
  Handle old = *ours;
  ours->allocation = theirs->allocation, ours->capacity = theirs->capacity, ours->size = theirs->size;
  theirs->allocation = old.allocation, theirs->capacity = old.capacity, theirs->size = old.size;
}

// Moves a tensor into the allocation of another, `offset` bytes after that one's first element.
EXPORT void dml_move_into(const Tensor* tensor, const Tensor* other, uint64_t offset) {
  place(tensor->core, handle_of(other), offset_of(other) + offset);
}

// Turns a view that torch-directml made, if it is a copy, into a true one.
EXPORT void dml_adopt(const Tensor* tensor) {
  Core* core = tensor->core;
  WayBack* way_back = core->way_back;
  if (!way_back) return;
  dml_adopt(way_back->base);
  dml_move_into(tensor, way_back->base, way_back->offset * core->item_size);
  call<int32_t>(core, Core::Slot::Attach, nullptr);
}
