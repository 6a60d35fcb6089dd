// Boxed kernels for torch.autocast. Each casts its arguments, and calls its operator again with autocast off.
#include "../export.h"
#include "layout.h"
#include "unwind.h"

namespace {

struct Autocast : Counted {
  enum Policy : int32_t { kKeep, kFloat16, kFloat32, kWidest, kFloat32Inside };  // as in _patch/autocast.py
  int32_t policy, arguments, results;
  int32_t dtype;  // the argument with which a caller overrules the policy, or -1
};

// For each float16 or float32 tensor on DirectML.
void for_each_float(Value* first, Value* last, auto visit) {
  for (Value* value = first; value < last; ++value) {
    // A TorchScript program keeps its own lists, which must not change.
    if (value->tag == Value::kList && value->list->references == 1)
      for_each_float(value->list->items.begin(), value->list->items.end(), visit);
    if (value->tag != Value::kTensor || !value->tensor->is_directml()) continue;
    if (value->tensor->dtype == Tensor::kFloat16 || value->tensor->dtype == Tensor::kFloat32) visit(*value);
  }
}

void cast(Value* first, Value* last, int8_t dtype) {
  for_each_float(first, last, [&](Value& value) {
    if (value.tensor->dtype == dtype) return;
    Tensor* result;
    torch.cached_cast(&result, dtype, &value.tensor, Tensor::kDirectML);
    value.release(), value.tensor = result;
  });
}

void cast_and_call(const Autocast& autocast, void* const* op, Stack* stack) {
  Value *last = stack->end(), *first = last - autocast.arguments;
  bool is_overruled = autocast.dtype >= 0 && first[autocast.dtype].tag != Value::kNone, any_is_wide = false;
  bool first_is_narrow = first->tag == Value::kTensor && first->tensor->dtype == Tensor::kFloat16;
  switch (is_overruled ? Autocast::kKeep : autocast.policy) {
    case Autocast::kKeep: break;
    case Autocast::kFloat16: cast(first, last, Tensor::kFloat16); break;
    case Autocast::kWidest:
      for_each_float(first, last, [&](Value& value) { any_is_wide |= value.tensor->dtype == Tensor::kFloat32; });
      if (!any_is_wide) break;
      [[fallthrough]];
    default: cast(first, last, Tensor::kFloat32);
  }
  torch.call_boxed(torch.dispatcher, op, stack);
  if (autocast.policy == Autocast::kFloat32Inside && first_is_narrow)
    cast(stack->end() - autocast.results, stack->end(), Tensor::kFloat16);
}

UNWIND_HANDLER(dml_restore_autocast, torch.set_autocast_enabled(Tensor::kDirectML, true))

void autocast_kernel(Counted* functor, void* const* op, uint64_t, Stack* stack) {
  ON_UNWIND(dml_restore_autocast);
  torch.set_autocast_enabled(Tensor::kDirectML, false);
  cast_and_call(*(Autocast*)functor, op, stack);
  torch.set_autocast_enabled(Tensor::kDirectML, true);
}

}  // namespace

// A kernel with these fields, which lives for ever.
EXPORT void dml_make_autocast(const Autocast* fields, Kernel* kernel) {
  *kernel = {for_ever(*fields), autocast_kernel};
}
