// Boxed kernels that stand in the dispatcher before torch-directml's (see docs/directml.md).
//
// Exceptions of the kernels that they call unwind through these functions, so nothing here has a destructor.
#include "../export.h"
#include "signature.h"

namespace {

struct Guard : Counted {
  Kernel stock;    // torch-directml's
  Kernel judge;    // in Python: its first result is defined if the call is inside the envelope
  Kernel outside;  // in Python
  View* view;      // for a view, in place of the first two; otherwise it is tried before `stock`
  void* finder;    // for the fallback: the operator of `outside`, which gives the kernel for an operator's entry
  int32_t arguments, results;
  int32_t first_written;  // the argument that the first result should be, or -1
  int32_t allocates;      // and does nothing else
  int32_t leaves_open;    // whether the verdicts are the same for all ordinary floats
  int32_t training;       // the argument without which the later results are empty, or -1
};

// Each entry is a signature whose last bit is the verdict. It is one word, so threads need no lock.
constexpr int kBuckets = 1 << 14, kWays = 4;
uint64_t verdicts[kBuckets][kWays];

bool judge(const Guard& guard, void* const* op, uint64_t keys, const Value* arguments) {
  Value copies[kMostArguments];
  for (int i = 0; i < guard.arguments; ++i)
    if ((copies[i] = arguments[i]).is_counted()) copies[i].object->retain();
  Stack stack{{copies, copies + guard.arguments, copies + kMostArguments}};
  guard.judge(op, keys, &stack);
  bool inside = copies[0].is_counted();
  for (const Value& result : stack) result.release();
  return inside;
}

bool is_inside(const Guard& guard, void* const* op, uint64_t keys, const Value* arguments) {
  Signature signature(&guard, guard.leaves_open);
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
  has_only_allocated &= guard.allocates;
  if (Tensor* result = guard.view ? guard.view(arguments) : nullptr) return stack->finish(arguments, result);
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
  has_only_allocated = false;
  if (!view) return guard.outside(op, keys, stack);
  stack->finish(arguments, view);
}

void fallback_kernel(Counted* functor, void* const* op, uint64_t keys, Stack* stack) {
  const Guard& guard = *(Guard*)functor;
  Value entry{{.number = int64_t(*op)}, Value::kInt};
  Stack question{{&entry, &entry + 1, &entry + 1}};
  guard.outside(&guard.finder, keys, &question);  // through torch, which passes Python's exceptions on
  has_only_allocated = false;
  (*(const Kernel*)entry.number)(op, keys, stack);
}

}  // namespace

// A kernel for this guard, which lives for ever.
EXPORT void dml_make_guard(const Guard* fields, Kernel* kernel) {
  *kernel = {for_ever(*fields), fields->judge.boxed ? guard_kernel : fields->finder ? fallback_kernel : view_kernel};
}

EXPORT void dml_keep_kernel(const Kernel* kernel) {
  if (kernel->functor) kernel->functor->retain();
}

EXPORT void dml_forget_verdicts() { __builtin_memset(verdicts, 0, sizeof verdicts); }
