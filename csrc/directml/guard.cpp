// Boxed kernels that stand in the dispatcher before torch-directml's (see docs/directml.md).
//
// Exceptions of the kernels that they call unwind through these functions, so nothing here has a destructor.
#include <stdlib.h>

#include "../export.h"
#include "views.h"

namespace {

constexpr int kMostArguments = 16;

struct Guard : Counted {
  Kernel stock;    // torch-directml's
  Kernel judge;    // in Python: its first result is defined if the call is inside the envelope
  Kernel outside;  // in Python
  View* view;      // for a view, in place of the first two
  const Kernel* (*find_kernel)(void* entry);  // for the fallback: in Python
  int32_t arguments, results;
  int32_t first_written;  // the argument that the first result should be, or -1
  int32_t training;       // the argument without which the later results are empty, or -1
};

// A hash of all that an envelope may look at: everything but the values on the device.
struct Signature {
  uint64_t hash;
  bool known = true;
  int count = 0;
  const Tensor* earlier[kMostArguments];

  void add(uint64_t word) {
    auto product = (unsigned __int128)(hash ^ word ^ 0x2d358dccaa6c78a5) * 0x9e3779b97f4a7c15;
    hash = uint64_t(product) ^ uint64_t(product >> 64);
  }

  void add_host_tensor(const Tensor& tensor) {
    add(tensor.rank << 8 | (tensor.flags & Tensor::kIsNumber));
    for (int64_t axis = 0; axis < tensor.rank; ++axis) add(tensor.size(axis)), add(tensor.stride(axis));
    uint64_t value = 0;
    if (tensor.device_type != Tensor::kCpu || !tensor.storage) known = false;
    else if (int size = tensor.item_size(); size && !tensor.rank && tensor.storage->data)
      __builtin_memcpy(&value, tensor.storage->data + tensor.offset * size, size);
    add(value);
  }

  void add_device_tensor(const Tensor& tensor, bool in_list) {
    add(tensor.core->sizes.size() << 8 | is_partial(&tensor) << 7 | offset_of(&tensor) % kAlignment);
    for (int64_t size : tensor.core->sizes) add(size);
    for (int64_t stride : tensor.core->strides) add(stride);
    for (int i = 0; i < count; ++i)
      if (allocation_of(earlier[i]) == allocation_of(&tensor)) add(~i), add(offset_of(&tensor) - offset_of(earlier[i]));
    if (!in_list) earlier[count++] = &tensor;
  }

  void add(const Value& value, bool in_list = false) {
    add(value.tag);
    switch (value.tag) {
      case Value::kNone: return;
      case Value::kInt:
      case Value::kDouble: return add(value.number);
      case Value::kBool: return add(uint8_t(value.number));
      case Value::kDevice: return add(uint16_t(value.number));
      case Value::kString:
        for (const char* letter = value.string->text(); *letter; ++letter) add(*letter);
        return;
      case Value::kList:
        add(value.list->items.size());
        for (const Value& item : value.list->items) add(item, true);
        return;
      case Value::kTensor: {
        const Tensor& tensor = *value.tensor;
        if (!tensor.is_defined()) return;
        add(tensor.dtype << 16 | tensor.device_type << 8 | tensor.device_index), add(tensor.keys);
        return tensor.is_directml() ? add_device_tensor(tensor, in_list) : add_host_tensor(tensor);
      }
      default: known = false;
    }
  }
};

// Each entry is a signature whose last bit is the verdict. It is one word, so threads need no lock.
constexpr int kBuckets = 1 << 14, kWays = 4;
uint64_t verdicts[kBuckets][kWays];

bool judge(const Guard& guard, void* const* op, uint64_t keys, const Value* arguments) {
  Value copies[kMostArguments];
  for (int i = 0; i < guard.arguments; ++i)
    if ((copies[i] = arguments[i]).is_counted()) copies[i].object->retain();
  Stack stack{copies, copies + guard.arguments, copies + kMostArguments};
  guard.judge(op, keys, &stack);
  bool inside = copies[0].is_counted();
  for (const Value& result : stack) result.release();
  return inside;
}

bool is_inside(const Guard& guard, void* const* op, uint64_t keys, const Value* arguments) {
  Signature signature{uint64_t(&guard)};
  // From the last, so that each tensor of a list is held against the `out` after it.
  for (int i = guard.arguments - 1; i >= 0; --i) signature.add(arguments[i]);
  if (!signature.known) return false;
  uint64_t key = signature.hash | 1, *bucket = verdicts[(key >> 32) % kBuckets], *place = bucket + (key >> 1) % kWays;
  for (int way = 0; way < kWays; ++way) {
    uint64_t entry = __atomic_load_n(bucket + way, __ATOMIC_RELAXED);
    if ((entry | 1) == key) return entry & 1;
    if (!entry) place = bucket + way;
  }
  bool inside = judge(guard, op, keys, arguments);
  __atomic_store_n(place, key - !inside, __ATOMIC_RELAXED);
  return inside;
}

void replace(Value& result, Tensor* tensor) { result.release(), result.tensor = tensor; }

void run_stock(const Guard& guard, void* const* op, uint64_t keys, Stack* stack) {
  Value* arguments = stack->end() - guard.arguments;
  bool is_evaluating = guard.training >= 0 && !uint8_t(arguments[guard.training].number);
  int written = guard.first_written < 0 ? 0 : guard.results;
  Tensor* targets[kMostArguments];
  bool held[kMostArguments];
  for (int i = 0; i < written; ++i) {
    targets[i] = arguments[guard.first_written + i].tensor;
    // The caller nearly always keeps it alive, and a reference of ours would leak if the kernel threw.
    if ((held[i] = targets[i]->references == 1)) targets[i]->retain();
  }
  guard.stock(op, keys, stack);
  Value* results = stack->end() - guard.results;
  for (int i = 0; i < written; ++i) {
    // Some kernels assign another tensor to the C++ variable that they should write to, which boxing loses.
    if (Tensor* result = results[i].tensor; result != targets[i]) {
      if (result->is_directml() && allocation_of(result) == allocation_of(targets[i]))
        call<int32_t>(targets[i]->core, Core::Slot::SetGeometry, &result->core->sizes, &result->core->strides);
      else torch.copy(targets + i, &result, false);
      targets[i]->retain(), replace(results[i], targets[i]);
    }
    if (held[i]) targets[i]->release();
  }
  for (int i = 1; is_evaluating && i < guard.results; ++i)
    if (Tensor* empty = empty_view(results[i].tensor)) replace(results[i], empty);
}

void guard_kernel(Counted* functor, void* const* op, uint64_t keys, Stack* stack) {
  const Guard& guard = *(Guard*)functor;
  if (is_inside(guard, op, keys, stack->end() - guard.arguments)) run_stock(guard, op, keys, stack);
  else guard.outside(op, keys, stack);
}

void view_kernel(Counted* functor, void* const* op, uint64_t keys, Stack* stack) {
  const Guard& guard = *(Guard*)functor;
  Value* arguments = stack->end() - guard.arguments;
  Tensor* view = guard.view(arguments);
  if (!view) return guard.outside(op, keys, stack);
  while (stack->last > arguments + 1) (--stack->last)->release();
  replace(arguments[0], view);
}

void fallback_kernel(Counted* functor, void* const* op, uint64_t keys, Stack* stack) {
  const Guard& guard = *(Guard*)functor;
  const Kernel* kernel = guard.find_kernel(*op);
  (kernel ? *kernel : guard.stock)(op, keys, stack);  // Ctrl-C can leave Python without an answer
}

}  // namespace

// A kernel for this guard, which lives for ever.
EXPORT void dml_make_guard(const Guard* fields, Kernel* kernel) {
  auto* guard = (Guard*)malloc(sizeof(Guard));
  *guard = *fields;
  guard->references = guard->weak_references = 1 << 30;
  *kernel = {guard, guard->view ? view_kernel : guard->find_kernel ? fallback_kernel : guard_kernel};
}

EXPORT void dml_keep_kernel(const Kernel* kernel) {
  if (kernel->functor) kernel->functor->retain();
}

// Of up to four tensors on DirectML, any of which may be null.
EXPORT uint64_t dml_signature(Tensor* a, Tensor* b, Tensor* c, Tensor* d) {
  Signature signature{};
  Tensor* tensors[] = {a, b, c, d};
  for (Tensor* tensor : tensors) signature.add(Value{{.tensor = tensor}, tensor ? Value::kTensor : Value::kNone});
  return signature.hash;
}

EXPORT void dml_forget_verdicts() { __builtin_memset(verdicts, 0, sizeof verdicts); }
