// torch-directml keeps a view at an offset as a copy, and says that every offset is 0. Here a view gets a window on its
// base's memory, which torch-directml's kernels bind as they would any other.
#include "views.h"

#include <stdlib.h>

#include "../export.h"

namespace {

constexpr int kMostAxes = 64;  // as in torch
constexpr int32_t kNotImplemented = 0x80004001;

bool ready;  // whether tensors report their offsets yet

struct Window : Memory {
  uint32_t references;
  Memory* allocation;
  uint64_t offset, size;

  static int32_t query_interface(Window*, const void*, void** out) { return *out = nullptr, kNoInterface; }
  static uint32_t add_ref(Window* self) { return __atomic_add_fetch(&self->references, 1, __ATOMIC_RELAXED); }
  static uint32_t release(Window* self) {
    if (uint32_t left = __atomic_sub_fetch(&self->references, 1, __ATOMIC_ACQ_REL)) return left;
    call<uint32_t>(self->allocation, IUnknown::Release);
    free(self);
    return 0;
  }
  // From the aligned offset before the first element. Only our strided shaders get a window that starts elsewhere.
  template <Slot slot> static int32_t range(Window* self, void** resource, uint64_t* offset, uint64_t* size) {
    int32_t result = call<int32_t>(self->allocation, slot, resource, offset, size);
    uint64_t skipped = self->offset % kAlignment;
    *offset += self->offset - skipped, *size = (skipped + self->size + 3) / 4 * 4;
    return result;
  }
  // An allocation moves to and from the host only as a whole.
  static int32_t transfer(Window*) { return kNotImplemented; }
};

void* const window_methods[] = {(void*)Window::query_interface,
                                (void*)Window::add_ref,
                                (void*)Window::release,
                                (void*)Window::range<Memory::Slot::GetBuffer>,
                                (void*)Window::range<Memory::Slot::GetCopySource>,
                                (void*)Window::range<Memory::Slot::GetCopyTarget>,
                                (void*)Window::transfer,
                                (void*)Window::transfer};

Window* window_of(const Tensor* tensor) {
  Memory* memory = tensor->core->memory;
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

// Puts the core's first element `offset` bytes into the allocation.
void place(Core* core, Memory* allocation, uint64_t offset) {
  uint64_t span = span_of(core->sizes, core->strides, core->item_size);
  Memory *old = core->memory, *memory = allocation;
  if (!allocation) return;
  call<uint32_t>(allocation, IUnknown::AddRef);
  if (offset || span != size_of(allocation)) {
    memory = (Window*)malloc(sizeof(Window));
    *(Window*)memory = {{window_methods}, 1, allocation, offset, span};
  }
  core->memory = memory;
  if (old) call<uint32_t>(old, IUnknown::Release);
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
  Memory* allocation = allocation_of(base);
  uint64_t span = span_of(sizes, strides, base->core->item_size);
  Core* core;
  if ((span && offset + span > size_of(allocation)) || call<int32_t>(base->core, Core::Slot::Clone, &core) < 0)
    return nullptr;
  call<int32_t>(core, Core::Slot::SetGeometry, &sizes, &strides);
  place(core, allocation, offset);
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
  if (unknown && known) known *= *unknown = count / known;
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
  return rank == (format == kChannelsLast ? 4 : 5) &&
         is_packed(core, [&](int64_t i) { return i == 0 ? 1 : i == rank - 1 ? 0 : rank - i; });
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
  return is_partial(tensor) ? window_of(tensor)->allocation : tensor->core->memory;
}

uint64_t offset_of(const Tensor* tensor) { return is_partial(tensor) ? window_of(tensor)->offset : 0; }

bool is_partial(const Tensor* tensor) { return window_of(tensor); }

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

// Moves a tensor into the allocation of another, `offset` bytes after that one's first element.
EXPORT void dml_move_into(const Tensor* tensor, const Tensor* other, uint64_t offset) {
  place(tensor->core, allocation_of(other), offset_of(other) + offset);
}

// Turns a view that torch-directml made, if it is a copy, into a true one.
EXPORT void dml_adopt(const Tensor* tensor) {
  Core* core = tensor->core;
  WayBack* way_back = core->way_back;
  if (!way_back) return dml_move_into(tensor, tensor, 0);
  dml_adopt(way_back->base);
  dml_move_into(tensor, way_back->base, way_back->offset * core->item_size);
  call<int32_t>(core, Core::Slot::Attach, nullptr);
}
